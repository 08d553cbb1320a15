// llvmpipe allows an invocation 65535 turns of loops in all, and silently ends every loop after its first turn from then
// on. A kernel can ask, as the last thing that it does, whether that has happened.
fn loops_were_cut() -> bool {
    var turns = 0u;
    while turns < 2u + unseen_zeros.x { turns++; }
    return turns < 2u;
}
