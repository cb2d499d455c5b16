/* Gives MLX the OpenBLAS inside NumPy's wheel, whose functions have other names and take 64-bit sizes. */
#include <stdint.h>

#define FORWARD(name, real)                                                                               \
    void (*forward_##name)(int, int, int, int64_t, int64_t, int64_t, real, const real *, int64_t,         \
                           const real *, int64_t, real, real *, int64_t);                                 \
    void cblas_##name(int order, int transpose_a, int transpose_b, int m, int n, int k, real alpha,       \
                      const real *a, int lda, const real *b, int ldb, real beta, real *c, int ldc) {      \
        forward_used = 1;                                                                                 \
        forward_##name(order, transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);    \
    }

/* Shows that MLX's products really come this way. */
int forward_used;

FORWARD(sgemm, float)
FORWARD(dgemm, double)
