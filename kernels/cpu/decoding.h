// Decoding by a whole network. It follows the `advance` methods in model/, and updates the same tensors of their
// `DecodingState`, so either may take the next step. model/stepping.py lists those tensors in the order of their use.
#pragma once
#include "network.h"

// Four columns of `y = x map^T`, for ROWS rows. Past the map's end, its last row is computed again.
template <int ROWS>
inline void dot_block(const Matrix& x, const Matrix& map, const Matrix& y, Size row, Size column) {
    Vector sums[4][ROWS] = {};
    Size own[4];
    for (int c = 0; c < 4; c++) own[c] = std::min(column + c, map.rows - 1);
    for (Size at = 0; at < x.columns; at += LANES)
        for (int c = 0; c < 4; c++)
            for (int r = 0; r < ROWS; r++) sums[c][r] += load(map[own[c]] + at) * load(x[row + r] + at);
    for (int c = 0; c < 4; c++)
        for (int r = 0; r < ROWS; r++) y[row + r][own[c]] = sum(sums[c][r]);
}

// y = x map^T, with the map as it lies: a step has too few rows to repay a transpose.
[[gnu::noinline]] inline void dots(Matrix x, Matrix map, Matrix y) {
    for (Size column = 0; column < map.rows; column += 4) {
        Size row = 0;
        for (; row + 3 <= x.rows; row += 3) dot_block<3>(x, map, y, row, column);
        for (; row < x.rows; row++) dot_block<1>(x, map, y, row, column);
    }
}

// Reads each row's new ids, one step at a time, and writes the logits that follow the last of them.
class Stepper {
public:
    explicit Stepper(Reader& in) : in(in) {}

    void run() {
        const char* state = in.at;
        for (Size done = 0;; done++) {
            Rows rows;
            for (Size at = 0; at < state_rows.rows; at++)
                if (const Size t = offsets.data[at] + done; t < offsets.data[at + 1])
                    rows.push_back({at, state_rows.data[at], ids.data[t], 0});
            if (rows.empty()) break;
            in.at = state, count(rows);
            const Scratch x = stage(0, stack(network.embedding, {}, rows), rows);
            for (Size at = 0; at < x.rows; at++) std::copy_n(x[at], x.columns, last[rows[at].in_batch]);
            if (!network.head.orders) continue;
            const Indices recent = in;
            for (const Row& row : rows) hash(row, network.head.orders, recent, hints[row.in_batch] + CONTEXTS);
        }
        write_logits(network.head, last, hints, logits);
    }

    // As `Network.logits`, for a few rows.
    static void write_logits(const OutputHead& head, Matrix x, Indices hints, Matrix logits) {
        times(x, head.units.value, logits);
        head.finish(x, hints, logits);
    }

private:
    struct Row {
        Size in_batch, in_state, id, position;
    };
    struct Match {
        Size rank, guess;
    };
    using Rows = std::vector<Row>;

    static constexpr Size TASK = 1 << 16;  // the fewest multiply-adds that are worth handing to another thread

    Reader& in;
    Network network{in};
    Indices ids = in, offsets = in;  // The rows' new ids lie end to end.
    Indices state_rows = in;
    Matrix logits = in;
    Indices stages = in;  // counts each row's chunk starts, over all stages; zero at first
    Scratch last{logits.rows, network.head.units.value.columns};  // what the head reads
    Size hint_count = CONTEXTS + network.head.orders.rows;
    std::vector<int64_t> hint_memory = std::vector<int64_t>(logits.rows * hint_count);
    Indices hints{hint_memory.data(), logits.rows, hint_count, hint_count};

    // Calls `task(first, end)` for parts of `size` items, which cost `work` multiply-adds in all.
    static void share(Size size, Size work, const std::function<void(Size, Size)>& task) {
        const Size parts = std::clamp(work / TASK, Size(1), threads);
        parallel(parts, [&](Size part) { task(size * part / parts, size * (part + 1) / parts); });
    }

    [[gnu::noinline]] static void times(Matrix x, Matrix map, Matrix y) {
        if (!x.rows) return;
        share(map.rows, x.rows * map.rows * map.columns, [&](Size first, Size end) {
            dots(x, map.some_rows(first, end - first), y.some_columns(first, end - first));
        });
    }

    [[gnu::noinline]] static Scratch times(Matrix x, const Weight& map) {
        const Scratch y(x.rows, map.value.rows);
        times(x, map.value, y);
        return y;
    }

    [[gnu::noinline]] static Scratch plus(Scratch y, Matrix x) {
        add(x, y);
        return y;
    }

    [[gnu::noinline]] static Scratch normed(Matrix x, const Weight& gain, float epsilon) {
        const Scratch y(x.rows, x.columns);
        for (Size row = 0; row < x.rows; row++) {
            const float scale = 1 / std::sqrt(dot(x[row], x[row], x.columns) / x.columns + epsilon);
            for (Size at = 0; at < x.columns; at += LANES)
                store(y[row] + at, load(x[row] + at) * scale * load(gain.value.data + at));
        }
        return y;
    }

    // Gives each row its position in a level, and counts the step.
    void count(Rows& rows) {
        const Indices read = in;
        for (Row& row : rows) row.position = read.data[row.in_state]++;
    }

    // Writes the hash of each n-gram that ends at the row's new id, and then appends that id to `recent`.
    static void hash(const Row& row, Indices orders, Indices recent, int64_t* hashes) {
        int64_t* end = recent[row.in_state] + recent.columns;
        uint64_t hashed = 0;
        for (Size back = 0, order = 0; order < orders.rows; back++) {
            const Size unit = back > row.position ? 0 : symbol(back ? end[-back] : row.id);
            hashed = (hashed + unit + 1) * MULTIPLIER % MODULUS;
            if (back + 1 == orders.data[order]) hashes[order++] = hashed;
        }
        if (recent.columns) std::copy(end - recent.columns + 1, end, end - recent.columns), end[-1] = row.id;
    }

    // Each `step` takes one layer through one position of each row, and reads any state of that layer from `in`.

    Scratch step(const Embedding& layer, const Rows& rows) {
        const Indices recent = in, keys = layer.keys.sorted;
        const Matrix units = layer.units.value, table = layer.table.value;
        const Scratch y(rows.size(), units.columns);
        std::vector<int64_t> hashes(layer.orders.rows);
        for (Size at = 0; at < y.rows; at++) {
            std::copy_n(units[symbol(rows[at].id)], y.columns, y[at]);
            hash(rows[at], layer.orders, recent, hashes.data());
            for (Size order = 0; order < layer.orders.rows; order++) {
                const int64_t hashed = hashes[order];
                Size entry = hashed % table.rows;
                if (keys) entry = std::lower_bound(keys.data, keys.data + keys.rows - 1, hashed) - keys.data;
                if (keys && keys.data[entry] != hashed) continue;
                float* slice = y[at] + order % layer.slices * table.columns;
                for (Size column = 0; column < table.columns; column++) slice[column] += table[entry][column];
            }
        }
        return y;
    }

    Scratch step(const Copier& layer, Scratch x, const Rows& rows) {
        const Indices recent = in, hashes = in, read = in;  // The last two have a slot for each position.
        const Size orders = layer.orders.rows, width = x.columns;
        for (Size at = 0; at < x.rows; at++) {
            const Row& row = rows[at];
            int64_t *earlier = hashes[row.in_state], *own = earlier + row.position * orders;
            hash(row, layer.orders, recent, own);
            read[row.in_state][row.position] = row.id;
            Match match{0, START};
            for (Size t = row.position - 1; t >= 0; t--)
                for (Size rank = orders; rank > match.rank; rank--)
                    if (earlier[t * orders + rank - 1] == own[rank - 1]) match = {rank, read[row.in_state][t + 1]};
            hints[row.in_batch][RANK] = match.rank, hints[row.in_batch][GUESS] = match.guess;
            const float *scale = layer.scale_and_shift.value[match.rank], *shift = scale + width;
            const float* unit = layer.units.value[symbol(match.guess)];
            for (Size column = 0, half = width / 2; column < width; column++)
                x[at][column] += scale[column] * unit[column < half ? column + half : column - half] + shift[column];
        }
        return x;
    }

    static Scratch step(const PadOrSlice& layer, Matrix x) {
        const Scratch y(x.rows, layer.width);
        for (Size row = 0; row < x.rows; row++) {
            float* rest = std::copy_n(x[row], std::min(x.columns, y.columns), y[row]);
            std::copy_n(layer.padding.value.data, layer.padding.value.rows, rest);
        }
        return y;
    }

    static Scratch step(const MLP& layer, Matrix x) {
        const Scratch input = normed(x, layer.gain, layer.epsilon);
        const Scratch gate = times(input, layer.gate), up = times(input, layer.up);
        for (Size row = 0; row < x.rows; row++)
            for (Size at = 0; at < up.columns; at += LANES) {
                const Vector g = load(gate[row] + at);
                store(up[row] + at, g * sigmoid(g) * load(up[row] + at));
            }
        return plus(times(up, layer.out), x);
    }

    Scratch step(const Convolution& layer, Matrix x, const Rows& rows) {
        const Matrix recent = in;  // [rows, earlier positions, oldest first; value, gate_in and gate_out]
        const Matrix taps = layer.taps.value;
        const Size width = x.columns, reach = taps.rows - 1;
        const Scratch input = normed(x, layer.gain, layer.epsilon), maps(x.rows, 3 * width);
        Size column = 0;
        for (const Weight* map : {&layer.value, &layer.gate_in, &layer.gate_out})
            times(input, map->value, maps.some_columns(column, width)), column += width;
        for (Size row = 0; row < x.rows; row++) {
            float* earlier = recent[rows[row].in_state];
            for (Size at = 0; at < width; at += LANES) {
                Vector total{};
                for (Size back = 0; back <= reach; back++) {
                    const float* own = back ? earlier + (reach - back) * maps.columns : maps[row];
                    total += load(taps[back] + at) * (load(own + at) * load(own + width + at));
                }
                store(input[row] + at, total * load(maps[row] + 2 * width + at));
            }
            std::copy_n(maps[row], maps.columns, std::copy(earlier + maps.columns, earlier + recent.columns, earlier));
        }
        return plus(times(input, layer.out), x);
    }

    // Normalises, scales and rotates one head's query or key, in place.
    [[gnu::noinline]] static void prepare(
        float* head, Size width, float scale, Size position, const AttentionSettings& settings
    ) {
        if (settings.qk_epsilon) scale /= std::sqrt(dot(head, head, width) / width + float(settings.qk_epsilon));
        for (Size at = 0; at < width; at += LANES) store(head + at, load(head + at) * scale);
        for (Size pair = 0, pairs = settings.cosines.columns; pair < pairs; pair++) {
            const float a = head[pair], b = head[pairs + pair];
            const float cosine = settings.cosines[position][pair], sine = settings.sines[position][pair];
            head[pair] = a * cosine - b * sine, head[pairs + pair] = a * sine + b * cosine;
        }
    }

    // Replaces one head's query by its mean of the values.
    static void attend(Matrix query, Matrix keys, Matrix values) {
        const Scratch scores(1, keys.rows);
        const Size span = padded(keys.rows);
        dots(query, keys, scores);
        std::fill(scores.data + keys.rows, scores.data + span, -INFINITY);
        Vector most = all(-INFINITY), total{};
        for (Size at = 0; at < span; at += LANES) most = larger(most, load(scores.data + at));
        const float best = largest(most);
        for (Size at = 0; at < span; at += LANES)
            store(scores.data + at, exponential(load(scores.data + at) - best)), total += load(scores.data + at);
        multiply(Matrix(scores), values, query);
        for (Size at = 0; at < query.columns; at += LANES) store(query.data + at, load(query.data + at) / sum(total));
    }

    Scratch step(const Attention& layer, Matrix x, const Rows& rows) {
        const Matrix cache = in;  // [rows; keys and then values, heads, slots, head width]; a ring, for a window
        const Size heads = layer.settings.heads, width = x.columns / heads, slots = cache.columns / (2 * x.columns);
        const Scratch input = normed(x, layer.gain, layer.epsilon);
        const Scratch q = times(input, layer.query), k = times(input, layer.key), v = times(input, layer.value);
        share(x.rows * heads, x.rows * cache.columns, [&](Size task, Size end) {
            for (; task < end; task++) {
                const Size at = task / heads, head = task % heads, first = head * width, position = rows[at].position;
                const Size seen = std::min(position + 1, slots);
                const Matrix keys{cache[rows[at].in_state] + first * slots, seen, width, width};
                const Matrix values{keys.data + x.columns * slots, seen, width, width};
                prepare(q[at] + first, width, 1 / std::sqrt(float(width)), position, layer.settings);
                prepare(k[at] + first, width, 1, position, layer.settings);
                std::copy_n(k[at] + first, width, keys[position % slots]);
                std::copy_n(v[at] + first, width, values[position % slots]);
                attend(q.some_rows(at, 1).some_columns(first, width), keys, values);
            }
        });
        return plus(times(q, layer.out), x);
    }

    [[gnu::noinline]] Scratch stack(const Stack& stack, Scratch x, const Rows& rows) {
        for (const auto& owned : stack.layers) {
            const Layer* any = owned.get();
            if (auto layer = dynamic_cast<const MLP*>(any)) x = step(*layer, x);
            else if (auto layer = dynamic_cast<const Attention*>(any)) x = step(*layer, x, rows);
            else if (auto layer = dynamic_cast<const Convolution*>(any)) x = step(*layer, x, rows);
            else if (auto layer = dynamic_cast<const Norm*>(any)) x = normed(x, layer->gain, layer->epsilon);
            else if (auto layer = dynamic_cast<const Embedding*>(any)) x = step(*layer, rows);
            else if (auto layer = dynamic_cast<const Copier*>(any)) x = step(*layer, x, rows);
            else if (auto layer = dynamic_cast<const PadOrSlice*>(any)) x = step(*layer, x);
            else {
                const auto& linear = dynamic_cast<const Linear&>(*any);
                x = times(x, linear.map);
                if (linear.bias.value) x = plus(x, repeated(linear.bias.value, x.rows));
            }
        }
        return x;
    }

    static bool is_in_word(int64_t byte) {
        const int64_t lower = byte | 0x20;
        return (lower >= 'a' && lower <= 'z') || (byte >= '0' && byte <= '9') || (byte >= 0x80 && byte < 0xC0);
    }

    // The chunker's probability of a start in each row, before any is forced.
    std::vector<float> probabilities(const Stage& stage, Matrix h, const Rows& rows) {
        const Matrix last_h = in;
        const Indices last_id = in;
        const Size period = in;  // of evenly spaced starts, in 2^-20 positions; 0 for a start after each word
        std::vector<float> p(h.rows);
        const Scratch before(h.rows, h.columns);
        for (Size at = 0; at < h.rows; at++) {
            const Row& row = rows[at];
            const int64_t previous = std::exchange(last_id.data[row.in_state], row.id);
            std::copy_n(last_h[row.in_state], h.columns, before[at]);
            std::copy_n(h[at], h.columns, last_h[row.in_state]);
            const bool follows_word = is_in_word(previous) || previous > 0xFF;  // as in `Space`
            p[at] = period ? (row.position << 20) % period < 1 << 20 : follows_word && !is_in_word(row.id);
        }
        if (!stage.has_router()) return p;
        const auto& router = static_cast<const Router&>(*stage.router.layers[0]);
        const Scratch q = times(before, router.query), k = times(h, router.key);
        for (Size at = 0; at < h.rows; at++) {
            p[at] = (1 - Router::Cosine(q[at], k[at], h.columns).value) / 2;
            if (const Matrix threshold = stage.routing.controller_threshold) {
                const float own = Routing::limited(p[at]);
                p[at] = own / (own + (1 - own) * std::exp(*threshold.data));
            }
        }
        return p;
    }

    // Only the rows that start a chunk reach the inner stage. It runs even with none, to read past its state.
    [[gnu::noinline]] Scratch stage(size_t number, Scratch x, const Rows& rows) {
        if (number == network.stages.size()) return stack(network.main, x, rows);
        const Stage& own = network.stages[number];
        const Scratch h = stack(own.encoder, x, rows);
        std::vector<float> p = probabilities(own, h, rows);
        const Indices since = in;
        const Matrix pool = in, smooth = in;  // `pool` is null if each chunk takes the row at its start.

        Rows inner;
        std::vector<float> weights;
        Scratch pooled(h.rows, h.columns);
        for (Size at = 0; at < h.rows; at++) {
            const Size row = rows[at].in_state, size = ++since.data[row];
            for (Size column = 0; pool && column < h.columns; column += LANES) {
                const Vector before = load(pool[row] + column), now = load(h[at] + column);
                const Vector mean = before + (now - before) / float(size);
                store(pool[row] + column, size == 1 ? now : own.pooling == Pooling::MAX ? larger(before, now) : mean);
            }
            if (rows[at].position == 0 || (size == own.routing.max_length && !(p[at] > 0.5f))) p[at] = 1;
            if (!(p[at] > 0.5f)) continue;
            since.data[row] = 0, stages.data[rows[at].in_batch]++;
            std::copy_n(pool ? pool[row] : h[at], h.columns, pooled[inner.size()]);
            inner.push_back(rows[at]), weights.push_back(std::min(p[at], 1 - Stage::LEAST_WEIGHT));
        }
        pooled.rows = inner.size(), count(inner);
        const Scratch z = stack(own.narrow, stage(number + 1, stack(own.widen, pooled, inner), inner), inner);
        for (Size k = 0; k < z.rows; k++)
            for (Size column = 0; column < z.columns; column += LANES) {
                float* place = smooth[inner[k].in_state] + column;
                store(place, weights[k] * load(z[k] + column) + (1 - weights[k]) * load(place));
            }

        x = stack(own.skip, h, rows);
        for (Size at = 0; at < h.rows; at++) add(smooth.some_rows(rows[at].in_state, 1), x.some_rows(at, 1));
        return stack(own.decoder, own.identity_skip ? plus(x, h) : x, rows);
    }
};
