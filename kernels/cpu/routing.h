// From a router's scores to chunks, and the router's losses and statistics. model/chunkers has the reference.
#pragma once
#include "products.h"

constexpr Size BINS = 1024;
constexpr float BINS_PER_E_FOLD = 50, FINEST = 1e-3f, RAMP = 0.01f, INSIDE_CHARACTER = -30, LOGIT_LIMIT = 1e-6f;

inline void count_in_histogram(float* counts, float value) {
    const float size = std::abs(value) / FINEST, asinh = std::log(size + std::sqrt(size * size + 1));
    const float bin = std::copysign(asinh, value) * BINS_PER_E_FOLD + BINS / 2;
    counts[bin > 0 ? Size(std::min(bin, BINS - 1.f)) : 0]++;
}

// By how much the entropy of the next byte, or of the next character, exceeds that of the one before.
inline std::vector<float> entropy_increase(
    const std::vector<float>& entropy, Indices targets, const Sequences& sequences, bool by_character
) {
    const Size size = entropy.size();
    const auto is_inside = [&](Size t) {
        return by_character && t < size && targets.data[t] >> 6 == 2 && sequences.position[t] > 0;
    };
    std::vector<float> increase(size);
    for (Size t = 0; t < size; t++) {
        if (sequences.position[t] == 0 || is_inside(t)) {
            increase[t] = is_inside(t) ? INSIDE_CHARACTER : INFINITY;
            continue;
        }
        float next = entropy[t], last = entropy[t - 1];
        for (Size step = 1; step < 4 && is_inside(t + step); step++) next += entropy[t + step];
        for (Size step = 1; step < 4 && is_inside(t - step); step++) last += entropy[t - step - 1];
        increase[t] = next - last;
    }
    return increase;
}

// The settings and the state of `Router` in model/chunkers/router.py.
struct Routing {
    Matrix share, guidance_threshold, controller_threshold;  // one number each; the last is null without a controller
    double rate, ratio_weight, guidance_weight;
    Size max_length, by_character;

    static float limited(float score) { return std::clamp(score, LOGIT_LIMIT, 1 - LOGIT_LIMIT); }

    // sigmoid(logit(score) - threshold), with the forced starts. `slope` gets its derivative by the score.
    void probabilities(Matrix scores, const Sequences& sequences, float* p, float* slope) const {
        const float odds = controller_threshold ? std::exp(*controller_threshold.data) : 0;
        for (Size t = 0, since = 0; t < scores.rows; t++) {
            const float score = scores[t][0], own = limited(score);
            p[t] = controller_threshold ? own / (own + (1 - own) * odds) : score;
            slope[t] = !controller_threshold ? 1 : own == score ? p[t] * (1 - p[t]) / (own * (1 - own)) : 0;
            if (sequences.position[t] == 0 || (++since == max_length && !(p[t] > 0.5f))) p[t] = 1, slope[t] = 0;
            if (p[t] > 0.5f) since = 0;
        }
    }

    float inner_share() const { return controller_threshold ? 1 / rate : *share.data; }

    // Adds `scale` times the ratio loss and the guidance to `losses`, writes their gradient, and counts the statistics.
    void learn(
        Matrix scores, const Sequences& sequences, const std::vector<float>& increase, float scale, float* losses,
        Matrix grad, float* statistics
    ) const {
        const float n = rate, f = *share.data, for_ratio = scale * ratio_weight * n / (n - 1);
        const float for_guidance = scale * guidance_weight;
        double ratio = 0, guidance = 0;
        for (Size t = 0; t < scores.rows; t++) {
            const float p = scores[t][0], start = p + 1e-4f, none = 1 - p + 1e-4f;
            const float wanted = std::clamp((increase[t] - *guidance_threshold.data) / RAMP + 0.5f, 0.f, 1.f);
            ratio += (n - 1) * f * p + (1 - f) * (1 - p);
            guidance -= wanted * std::log(start) + (1 - wanted) * std::log(none);
            grad[t][0] = for_ratio * (n * f - 1) + for_guidance * ((1 - wanted) / none - wanted / start);

            statistics[0] += p > 0.5f;
            count_in_histogram(statistics + 1, increase[t]);
            if (controller_threshold && sequences.position[t] > 0) {
                const float logit = std::log(limited(p) / (1 - limited(p)));
                count_in_histogram(statistics + 1 + BINS, logit - *controller_threshold.data);
            }
        }
        losses[0] += for_ratio * ratio, losses[1] += for_guidance * guidance;
    }
};
