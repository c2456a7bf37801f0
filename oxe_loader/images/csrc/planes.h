/* Resizes the planes of a 4:2:0 video frame, and converts colour at the output's size. Levels are times 32. */

/* FFmpeg's converter rounds each of its products down, which darkens a frame by about one level. Doing the same keeps
 * resized frames in agreement with those at the stored size, and with other loaders'. Resized chroma lies between two
 * stored levels, so it gets a blend of their products. */
INLINE Vector chroma_term(Vector chroma, int factor) {
    Vector level = (chroma & splat(~31)) << 2, share = (chroma & splat(31)) << 10;
    Vector below = scale(level, splat(factor)) & splat(~31);
    Vector above = scale(level + splat(128), splat(factor)) & splat(~31);
    return below + scale(above - below, share);
}

INLINE Vector plane_at(const Plan *plan, const Vector *columns, int x) {
    Vector level;
    filter(&plan->across, x, columns + plan->across.first[x], 1, 1, &level);
    return clamp(level, splat(0), splat(WHITE));
}

OUTLINE void convert_across(const Plan plans[3], Vector *const columns[3], Matrix matrix, int width, Vector *band) {
    const Plan luma = plans[0], chroma = plans[1];
    const Vector black = splat(32 * matrix.black), rounding = splat(matrix.luma == 8192 ? 0 : 16), grey = splat(4096);
    for (int x = 0; x < width; x++, band += 3) {
        Vector y = scale((plane_at(&luma, columns[0], x) - black) << 2, splat(matrix.luma)) - rounding;
        Vector u = plane_at(&chroma, columns[1], x) - grey, v = plane_at(&chroma, columns[2], x) - grey;
        Vector color[3] = {
            y + chroma_term(v, matrix.red_v),
            y + chroma_term(u, matrix.green_u) + chroma_term(v, matrix.green_v),
            y + chroma_term(u, matrix.blue_u),
        };
        UNROLLED for (int c = 0; c < 3; c++) band[c] = clamp(scale(color[c], splat(1024)), splat(0), splat(255));
    }
}

OUTLINE bool resize_planes(Workspace *space, const Frame *frame, Target target) {
    Plan plans[3];
    size_t starts[4] = {0};
    for (int p = 0; p < 3; p++) {
        Pixels plane = frame->planes[p];
        plans[p] = p == 2 ? plans[1] : (Plan){.channels = 1, .tiles = (plane.width + TILE - 1) / TILE};
        plans[p].source = plane;
        starts[p + 1] = starts[p] + (size_t)plans[p].tiles * TILE;
        Sampling down = p ? frame->chroma_down : FULL, across = p ? frame->chroma_across : FULL;
        Buffer *axes = space->axes + 2 * p;
        if (p < 2 && (!plan_axis(space, axes, plane.height, target.height, down, NULL, &plans[p].down) ||
                      !plan_axis(space, axes + 1, plane.width, target.width, across, NULL, &plans[p].across)))
            return false;
    }
    Vector *all = reserve(&space->columns, starts[3] * sizeof(Vector));
    Vector *band = reserve(&space->bands, (size_t)target.width * 3 * sizeof(Vector));
    if (!all || !band) return false;
    Vector *const columns[3] = {all, all + starts[1], all + starts[2]};
    for (int top = 0; top < target.height; top += LANES) {
        int rows = at_most(target.height - top, LANES);
        for (int p = 0; p < 3; p++)
            if (!filter_down(space, &plans[p], top, rows, columns[p], 1)) return false;
        convert_across(plans, columns, frame->matrix, target.width, band);
        write_band(band, NULL, false, target, top, rows);
    }
    return true;
}
