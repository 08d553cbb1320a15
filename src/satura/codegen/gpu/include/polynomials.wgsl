// Written by tools/fit_wgsl_math.py.

// expm1(r) = r + r^2 P(r) for |r| <= log(2) / 2.
fn expm1_polynomial(x: f32) -> f32 {
    var p = 0.00138738f;
    p = fma(p, x, 0.00836763f);
    p = fma(p, x, 0.04166742f);
    p = fma(p, x, 0.16666536f);
    p = fma(p, x, 0.49999997f);
    return p;
}

// log(1 + f) = f + f^2 P(f) for 1 + f from sqrt(1/2) to sqrt(2).
fn log_polynomial(x: f32) -> f32 {
    var p = 0.08740574f;
    p = fma(p, x, -0.14309925f);
    p = fma(p, x, 0.14916778f);
    p = fma(p, x, -0.16570026f);
    p = fma(p, x, 0.19962156f);
    p = fma(p, x, -0.25001785f);
    p = fma(p, x, 0.33333948f);
    p = fma(p, x, -0.4999999f);
    return p;
}

// sin(r) = r + r^3 P(r^2) for |r| <= pi / 4.
fn sin_polynomial(x: f32) -> f32 {
    var p = -0.00019518292f;
    p = fma(p, x, 0.008332189f);
    p = fma(p, x, -0.16666655f);
    return p;
}

// cos(r) = 1 + r^2 P(r^2) for |r| <= pi / 4.
fn cos_polynomial(x: f32) -> f32 {
    var p = 2.4432333e-05f;
    p = fma(p, x, -0.001388731f);
    p = fma(p, x, 0.041666646f);
    p = fma(p, x, -0.5f);
    return p;
}

// atan(t) = t + t^3 P(t^2) for |t| <= tan(pi / 8).
fn atan_polynomial(x: f32) -> f32 {
    var p = -0.060898677f;
    p = fma(p, x, 0.10599121f);
    p = fma(p, x, -0.14244388f);
    p = fma(p, x, 0.19998528f);
    p = fma(p, x, -0.33333316f);
    return p;
}

// erf(x) = x + x P(x^2) for |x| <= 1.
fn erf_polynomial(x: f32) -> f32 {
    var p = 7.806897e-05f;
    p = fma(p, x, -0.00079978525f);
    p = fma(p, x, 0.005187162f);
    p = fma(p, x, -0.026853347f);
    p = fma(p, x, 0.11283579f);
    p = fma(p, x, -0.37612626f);
    p = fma(p, x, 0.12837917f);
    return p;
}

// erfc(x) = exp(-x^2) P((x - 2) / (x + 2)) / (x + 1/2) for x from 1/4 to 10.1.
fn erfc_polynomial(x: f32) -> f32 {
    var p = -0.00017944115f;
    p = fma(p, x, -0.000614741f);
    p = fma(p, x, 0.0006309012f);
    p = fma(p, x, 0.004317488f);
    p = fma(p, x, -0.0040191314f);
    p = fma(p, x, -0.027103456f);
    p = fma(p, x, 0.082026f);
    p = fma(p, x, -0.08301546f);
    p = fma(p, x, -0.04638192f);
    p = fma(p, x, 0.6384892f);
    return p;
}

// The binary digits of 2 / pi, the highest first. The point is after the first word.
const TWO_OVER_PI = array(
    0x00000000u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
