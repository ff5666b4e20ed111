// The short causal convolution on a CPU: see convolution.py.
//
// One vector of columns at a time walks down a strip of rows, with the last three inputs in registers. Each strip has
// its own part of the taps' gradient, so the result does not depend on how many threads there are.

constexpr int64_t TAPS = 4;

template <bool GATED, bool BACKWARD>
static void walk(
    const T* x, const float* taps, const int64_t* position, T* y, T* grad_x, float* grad_taps,
    int64_t first, int64_t end, int64_t length, bool biased, int64_t d) {
  constexpr int64_t STRIDE = GATED ? 3 * WIDTH : WIDTH;
  const Vector zero(0), one(1);
  const Vector tap0 = load(taps, d), tap1 = load(taps + WIDTH, d);
  const Vector tap2 = load(taps + 2 * WIDTH, d), tap3 = load(taps + 3 * WIDTH, d);
  const Vector bias = biased ? load(taps + TAPS * WIDTH, d) : zero;
  Vector u0 = zero, u1 = zero, u2 = zero, u3 = zero;  // The input, so many rows back.
  Vector du1 = zero, du2 = zero, du3 = zero;          // Its gradient so far, which is complete three rows later.
  Vector dtap0 = zero, dtap1 = zero, dtap2 = zero, dtap3 = zero, dbias = zero;

  for (int64_t t = std::max<int64_t>(0, first - 3); t < (BACKWARD ? end + 3 : end); t++) {
    const int64_t place = t < length ? position[t] : 0, at = t * STRIDE;
    u3 = u2, u2 = u1, u1 = u0;
    if (place == 0) u1 = u2 = u3 = zero;
    Vector grad = zero;
    if (t < length) u0 = GATED ? load(x + at, d) * load(x + at + WIDTH, d) : load(x + at, d);
    if (t >= first && t < length) {
      const Vector total = tap0 * u0 + tap1 * u1 + tap2 * u2 + tap3 * u3 + bias;
      const Vector gate = GATED ? load(x + at + 2 * WIDTH, d) : one / (one + total.neg().exp());
      if (!BACKWARD) store(y + t * WIDTH, d, gate * total);
      if (BACKWARD) grad = load(y + t * WIDTH, d);
      if (BACKWARD && GATED && t < end) store(grad_x + at + 2 * WIDTH, d, grad * total);
      grad *= GATED ? gate : gate * (one + total * (one - gate));
    }
    if (!BACKWARD) continue;

    if (t < end) dtap0 += grad * u0, dtap1 += grad * u1, dtap2 += grad * u2, dtap3 += grad * u3, dbias += grad;
    const Vector du = place >= 3 ? du3 + tap3 * grad : du3;
    du3 = place >= 2 ? du2 + tap2 * grad : du2;
    du2 = place >= 1 ? du1 + tap1 * grad : du1;
    du1 = tap0 * grad;
    if (t - 3 < first) continue;
    const int64_t behind = at - 3 * STRIDE;
    if (GATED) store(grad_x + behind + WIDTH, d, du * load(x + behind, d));
    store(grad_x + behind, d, GATED ? du * load(x + behind + WIDTH, d) : du);
  }

  if (!BACKWARD) return;
  store(grad_taps, d, dtap0), store(grad_taps + WIDTH, d, dtap1);
  store(grad_taps + 2 * WIDTH, d, dtap2), store(grad_taps + 3 * WIDTH, d, dtap3);
  if (biased) store(grad_taps + TAPS * WIDTH, d, dbias);
}

// Forward writes `y`. Backward reads the gradient from `y`.
extern "C" void kernel(
    const T* x, const float* taps, const int64_t* position, T* y, T* grad_x, float* grad_taps,
    int64_t length, int64_t strip, int64_t gated, int64_t biased, int64_t backward) {
  const auto run = gated ? (backward ? walk<true, true> : walk<true, false>)
                         : (backward ? walk<false, true> : walk<false, false>);
#pragma omp parallel for
  for (int64_t first = 0; first < length; first += strip) {
    float* part = backward ? grad_taps + first / strip * (TAPS + biased) * WIDTH : nullptr;
    for (int64_t d = 0; d < WIDTH; d += LANES) {
      run(x, taps, position, y, grad_x, part, first, std::min(first + strip, length), length, biased, d);
    }
  }
}
