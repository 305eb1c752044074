// How a matmul is cut up: into blocks that threads share, panels of the right factor, and register tiles.

namespace Gemm {

// A tile of results is ROWS rows by VECTORS vectors. That is enough sums to keep the FMA units busy, and narrow
// enough that a small weight has a panel for every thread.
#if defined(__aarch64__)
constexpr int VECTORS = 4;
#else
constexpr int VECTORS = 2;
#endif
constexpr int ROWS = 6, PANEL = VECTORS * W;

// The depth of one tile. A deep one spends less on its sums, and reads its panel from L2, which keeps up with all but
// AVX-512's pace.
constexpr int64_t DEPTH = W == 16 ? 192 : 1024;

INLINE int64_t bytes_of(Type type) { return type == Type::float32 ? 4 : 2; }

// Calls f on a value of the C++ type.
template <class F> INLINE auto with_type(Type type, F f) { return type == Type::float32 ? f(float{}) : type == Type::bfloat16 ? f(bf16{}) : f(f16{}); }

// The uses of `scratch`.
enum { LEFT_ROWS = 100, PANELS, SUMS, TEAM_SUMS, SLAB_SUMS, TURNED_SUMS };

INLINE const char* address(const Factor& f, int64_t matrix, int64_t row, int64_t column) {
    return (const char*)f.data + (matrix * f.next + row * f.down + column * f.across) * bytes_of(f.type);
}

// A tile walks the depth in groups of this many steps.
constexpr int GROUP = 4;

// An address for each step along the depth. Those of a group are `gap` bytes apart, and groups are `stride` bytes apart.
struct Walk {
    const char* at;
    int64_t gap, stride;

    static INLINE Walk evenly(const void* at, int64_t bytes) { return {(const char*)at, bytes, GROUP * bytes}; }
    static INLINE Walk over(const float* panel) { return evenly(panel, PANEL * sizeof(float)); }
    INLINE void skip(int64_t steps) { at += steps / GROUP * stride; }
};

// Rows of the left factor, times a panel of the right one.
struct Tile {
    const float* left;
    int64_t left_pitch, depth;
    Walk right, ahead;  // What is read, and what is prefetched meanwhile.
    float* to;
    int64_t pitch;
    bool adds;
    float* kept;
    float scale = 1;  // Of what it adds.

    INLINE void move_down(int64_t rows) { left += rows * left_pitch, to += rows * pitch, ahead.skip(depth); }
};

// Computes a tile on a panel of this type, where `rows` of the block remain. If more tiles follow and it `keeps` the
// panel, it leaves a contiguous float32 copy in `kept`. A narrow panel must be kept.
void compute_tile(const Tile&, int64_t rows, Type = Type::float32, bool keeps = false);

// Computes a whole tile whose left factor has its rows side by side, and its steps `left_pitch` apart. If it `keeps`
// that factor, it leaves a contiguous copy in `kept`.
void compute_turned_tile(const Tile&, bool keeps);

// Computes the tiles from this one down, for so many rows. The first widens a narrow panel for the others. Only the
// first `columns` are sure to be written.
void compute_tiles(Tile&, int64_t rows, Type = Type::float32, int64_t columns = PANEL);

// Copies part of a factor as `copy_block` does.
void copy(const Factor&, int64_t matrix, int64_t row, int64_t column, int64_t rows, int64_t columns, float* to, int64_t pitch);

// The same into a panel, which it fills out with zeros.
void copy_panel(const Factor&, int64_t matrix, int64_t row, int64_t column, int64_t rows, int64_t columns, float* to);

// The part of a product that a thread computes at one time, and where its sums go.
struct Block {
    int64_t matrix, top, rows, first, columns;
    float* sums;
    int64_t pitch;
    bool adds = false;  // Whether `scale` times its sums are added to what is there.
    float scale = 1;
};

// A way to multiply, and the largest block that suits it.
struct Method {
    Compute* compute;
    int64_t tall, wide;
};

// Computes this thread's share of the blocks, and runs the epilogue on each.
void share(const Product&, Method, Epilogue);

// Starts a block's top tile, for so many steps from k on. It reads the left factor in place, or a float32 copy of it.
Tile top_tile(const Product&, const Block&, int64_t k, int64_t steps);

}  // namespace Gemm
