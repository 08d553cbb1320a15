// Written by tools/fit_vector_math.py. Polynomials start with the constant term.

// log(2) as a sum. An exponent times the first part is exact.
static const float TABLE_LN2[] = {
    0.69314575f, 1.4286068e-06f};

// pi as a sum.
static const float TABLE_PI[] = {
    3.1415927f, -8.742278e-08f, -3.430249e-15f};

// exp(r) = 1 + r P(r) for |r| <= log(2) / 2.
static const float TABLE_EXP[] = {
    0.9999997f, 0.4999915f, 0.16667648f, 0.041897826f, 0.008289707f};

// expm1(r) = r + r^2 P(r) for |r| <= log(2) / 2.
static const float TABLE_EXPM1[] = {
    0.49999997f, 0.16666546f, 0.041667443f, 0.008366251f, 0.0013869938f};

// expm1(2 r) / 2 = r + r^2 P(r) for |r| <= log(2) / 4.
static const float TABLE_TANH[] = {
    0.99999994f, 0.66666186f, 0.33333954f, 0.13386002f, 0.0443838f};

// log(1 + f) = f + f^2 P(f) for 1 + f from sqrt(1/2) to sqrt(2).
static const float TABLE_LOG[] = {
    -0.4999999f, 0.33333948f, -0.25001785f, 0.19962156f, -0.16570026f, 0.14916778f, -0.14309925f, 0.08740574f};

// sin(r) = r + r^3 P(r^2) for |r| <= pi / 2.
static const float TABLE_SIN[] = {
    -0.1666666f, 0.0083330665f, -0.00019809442f, 2.6051475e-06f};

// erf(x) = y / (y + sqrt(pi) / 2), where y = x + (x (P(x)^4 + 3/4))^2, for x from 0 to 4.
static const float TABLE_ERF[] = {
    0.747527f, 0.2647555f, -0.0027588012f, 0.037657376f, -0.008975644f, 0.0065074055f, -0.0013318259f,
    0.00015718798f, 1.3573582e-05f};
