// How a matmul is cut up: into blocks that threads share, panels of the right factor, and register tiles.

namespace Gemm {

// A tile of results is ROWS rows by VECTORS vectors, which with its operands fills the registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int VECTORS = 4;
#else
constexpr int VECTORS = 2;
#endif
constexpr int ROWS = 6, PANEL = VECTORS * W;

// The depth of one tile. A deep one spends less on its sums, and reads its panel from L2, which keeps up with all but
// AVX-512's pace.
constexpr int64_t DEPTH = W == 16 ? 128 : 1024;

INLINE int64_t bytes_of(Type type) { return type == Type::float32 ? 4 : 2; }

// Calls f on a value of the C++ type.
template <class F> INLINE auto with_type(Type type, F f) { return type == Type::float32 ? f(float{}) : type == Type::bfloat16 ? f(bf16{}) : f(f16{}); }

// The uses of `scratch`.
enum { LEFT_ROWS = 100, PANELS, SUMS, TEAM_SUMS };

INLINE const char* address(const Factor& f, int64_t matrix, int64_t row, int64_t column) {
    return (const char*)f.data + (matrix * f.next + row * f.down + column * f.across) * bytes_of(f.type);
}

// Memory to prefetch while a tile is computed: `step` more bytes for each step along the depth.
struct Ahead {
    const char* at;
    int64_t step;
};

// Rows of the left factor, times a panel of the right one.
struct Tile {
    const float* left;
    int64_t left_pitch;
    const void* right;
    int64_t right_pitch, depth;
    float* to;
    int64_t pitch;
    bool adds;
    Ahead ahead;
    float* kept;

    INLINE void move_down(int64_t bytes_ahead) { left += ROWS * left_pitch, to += ROWS * pitch, ahead.at += bytes_ahead; }
};

using TileFunction = void (*)(const Tile&);

// The tile that is first to read a panel of this type, in a block of this many rows. If more tiles follow, it leaves
// a contiguous float32 copy of the panel in `kept`.
TileFunction first_tile(Type, int64_t rows);

// A tile of up to ROWS rows, on a contiguous float32 panel.
void later_tile(const Tile&, int64_t rows);

// Copies part of a factor as `copy_block` does.
void copy(const Factor&, int64_t matrix, int64_t row, int64_t column, int64_t rows, int64_t columns, float* to, int64_t pitch);

// The same into a panel, which it fills out with zeros.
void copy_panel(const Factor&, int64_t matrix, int64_t row, int64_t column, int64_t rows, int64_t columns, float* to);

// The part of a product that a thread computes at one time, and where its sums go.
struct Block {
    int64_t matrix, top, rows, first, columns;
    float* sums;
    int64_t pitch;
};

// A way to multiply, and the largest block that suits it.
struct Method {
    void (*compute)(const Product&, const Block&);
    int64_t tall, wide;
};

// Computes this thread's share of the blocks, and runs the epilogue on each.
void share(const Product&, Method, Epilogue);

// Points the tile at the block's rows of the left factor from step k on, or at a float32 copy of them.
void take_left(const Product&, const Block&, int64_t k, Tile&);

}  // namespace Gemm
