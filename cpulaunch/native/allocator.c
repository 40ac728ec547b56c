// The tensor allocator. Loaded before torch, it stands in for c10::alloc_cpu and c10::free_cpu, and keeps the pages
// of freed tensors for the next step. Whatever it declines goes to torch's own functions.
//
// A heap is one growing range of addresses, cut into blocks by best fit, whose free neighbours merge. A bit for each
// page says whether it may be resident, which lets an arena bound what it keeps.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define VISIBLE __attribute__((visibility("default")))
#define ALLOC_CPU "_ZN3c109alloc_cpuEm"
#define FREE_CPU "_ZN3c108free_cpuEPv"
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25  // Linux 6.1
#endif

int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);  // what pthread_atfork calls

enum {
    ALIGNMENT = 64,        // torch's own
    LARGE = 64 << 10,      // smaller blocks have their own heap, so that a kept loss value splits no large range
    CLASSES = 320,         // of sizes: eight for each power of two
    CANDIDATES = 16,       // blocks of one class that are compared for the best fit
    CHUNK_PAGES = 512,     // one huge page
    ARENAS = 16,           // the process's, and one for each NUMA node that has shards
    LEAST_SLACK = 8 << 20,
    BACK_OFF = 1000,       // small allocations that a thread leaves to malloc, once it has met another thread
};

typedef struct Block {
    _Alignas(ALIGNMENT) size_t size;  // with this header
    size_t size_before;               // of the block below; 0 for the first
    struct Block *next, *previous;    // in its free list
    bool free;
} Block;

typedef struct {
    uint64_t resident[CHUNK_PAGES / 64];  // handed out since they were last released
    uint32_t reuses;
    bool huge;
} Chunk;

typedef struct {
    char *base;
    _Atomic size_t size;  // the last header is an empty block that is never free
    Chunk *chunks;
    size_t chunks_size;
    Block *lists[CLASSES];
    uint64_t filled[CLASSES / 64];
} Heap;

// A size recurs once it is asked for after a block of it was freed. Only then are its pages worth keeping.
typedef enum { NEW, FREED, RECURS } History;

typedef struct {
    _Alignas(ALIGNMENT) atomic_bool locked;
    size_t live, resident;  // bytes
    size_t peak, trough;    // of `live`, since the last decay
    size_t earlier_bound;   // from the period before, which holds until a step has shown its peak again
    uint8_t history[CLASSES];
    Heap heaps[2];  // small, large
} Arena;

static Arena arenas[ARENAS];
static uintptr_t first_address;
static int span_bits, page_bits;  // of a heap's addresses; of a page
static bool use_huge_pages;
static _Atomic int64_t allowance;  // bytes by which the arenas may still grow; at 0 nothing is served or kept
static _Thread_local struct { int arena, back_off; } thread;

static void *(*_Atomic torchs_alloc)(size_t);
static void (*_Atomic torchs_free)(void *);
// Until the first allowance: how often torch has come here to allocate, and to free.
VISIBLE _Atomic int64_t cpulaunch_calls[2];
static _Atomic int64_t allowed_at;  // in microseconds; 0 before the first allowance

static bool try_lock(Arena *arena) { return !atomic_exchange_explicit(&arena->locked, true, memory_order_acquire); }
static void unlock(Arena *arena) { atomic_store_explicit(&arena->locked, false, memory_order_release); }
static void lock(Arena *arena) {
    for (int tries = 0; !try_lock(arena); tries++)
        if (tries > 1000) usleep(50);  // the holder is releasing pages
        else if (tries > 20) sched_yield();
}

// Free lists

static int class_of(size_t size) {
    size_t units = size / ALIGNMENT;
    int shift = 60 - __builtin_clzll(units | 8);
    return 8 * shift + (int)(units >> shift);
}

static Block *above(Block *block) { return (Block *)((char *)block + block->size); }

static void enlist(Heap *heap, Block *block, size_t size) {
    int class = class_of(size);
    block->size = size, block->free = true, block->previous = NULL, block->next = heap->lists[class];
    above(block)->size_before = size;
    if (block->next) block->next->previous = block;
    heap->lists[class] = block;
    heap->filled[class / 64] |= 1ull << class % 64;
}

static void delist(Heap *heap, Block *block) {
    int class = class_of(block->size);
    *(block->previous ? &block->previous->next : &heap->lists[class]) = block->next;
    if (block->next) block->next->previous = block->previous;
    if (!heap->lists[class]) heap->filled[class / 64] &= ~(1ull << class % 64);
    block->free = false;
}

static Block *merge_and_enlist(Heap *heap, Block *block) {
    Block *upper = above(block), *lower = (Block *)((char *)block - block->size_before);
    size_t size = block->size;
    if (upper->free) delist(heap, upper), size += upper->size;
    if (lower->free) delist(heap, lower), size += lower->size, block = lower;
    enlist(heap, block, size);
    return block;
}

// The first class from this one on that has a free block, or CLASSES.
static int next_filled(const Heap *heap, int class) {
    for (; class < CLASSES; class = (class | 63) + 1) {
        uint64_t rest = heap->filled[class / 64] >> class % 64;
        if (rest) return class + __builtin_ctzll(rest);
    }
    return CLASSES;
}

static Block *best_fit(const Heap *heap, size_t size) {
    Block *best = NULL;
    for (int class = class_of(size); !best && (class = next_filled(heap, class)) < CLASSES; class++) {
        Block *block = heap->lists[class];
        for (int left = size < LARGE ? 1 : CANDIDATES; block && left--; block = block->next)
            if (block->size >= size && (!best || block->size < best->size)) best = block;
    }
    return best;
}

// Pages

static size_t page_of(const Heap *heap, const void *address) { return ((char *)address - heap->base) >> page_bits; }
static size_t page_after(const Heap *heap, const void *end) { return page_of(heap, (char *)end - 1) + 1; }

static void advise(const Heap *heap, size_t page, size_t pages, int advice) {
    madvise(heap->base + (page << page_bits), pages << page_bits, advice);
}

// Sets the bits of the pages [first, end). Returns the bytes whose bits have changed.
static size_t mark(Heap *heap, size_t first, size_t end, bool resident) {
    size_t changed = 0;
    for (size_t page = first; page < end; page = (page | 63) + 1) {
        uint64_t *word = &heap->chunks[page / CHUNK_PAGES].resident[page % CHUNK_PAGES / 64];
        uint64_t range = ~0ull >> (64 - MIN(end - page, 64)) << page % 64, flips = range & (resident ? ~*word : *word);
        if (flips) *word ^= flips, changed += __builtin_popcountll(flips);
    }
    return changed << page_bits;
}

// Gives the kernel the pages that lie wholly between two addresses.
static void release(Arena *arena, Heap *heap, const void *from, const void *to) {
    size_t first = page_after(heap, from), end = page_of(heap, to), bytes = mark(heap, first, end, false);
    if (!bytes) return;
    arena->resident -= bytes;
    for (int64_t left = allowance; left > 0 && !atomic_compare_exchange_weak(&allowance, &left, left + bytes);) {}
    for (size_t index = first / CHUNK_PAGES; index * CHUNK_PAGES < end; index++) {
        Chunk *chunk = &heap->chunks[index];
        if (chunk->huge) advise(heap, index * CHUNK_PAGES, CHUNK_PAGES, MADV_NOHUGEPAGE);
        chunk->huge = false, chunk->reuses = 0;
    }
    advise(heap, first, end - first, MADV_DONTNEED);
}

// Releases free blocks until `target` bytes are resident. The smallest go first: they are the least likely to fit.
static void shrink(Arena *arena, size_t target) {
    for (int class = class_of((size_t)1 << page_bits); class < CLASSES; class++)
        for (Heap *heap = arena->heaps; heap < arena->heaps + 2; heap++)
            for (Block *block = heap->lists[class]; block && arena->resident > target; block = block->next) {
                char *end = (char *)above(block);
                size_t excess = arena->resident - target + ((size_t)2 << page_bits);
                if (excess < block->size - sizeof(Block)) release(arena, heap, end - excess, end);
                if (arena->resident > target) release(arena, heap, block + 1, end);
            }
}

// An arena holds its recent peak, and for the gaps between blocks a quarter of what comes and goes.
static size_t slack_of(const Arena *arena) { return MAX((arena->peak - arena->trough) / 4, (size_t)LEAST_SLACK); }

static void enforce_bound(Arena *arena) {
    size_t slack = slack_of(arena), bound = MAX(arena->peak + slack, arena->earlier_bound);
    if (arena->resident <= bound) return;
    shrink(arena, bound - slack / 8);
    // The rest shares its pages with live blocks. Looking for it at each allocation would be in vain.
    if (arena->resident > bound) arena->peak = arena->resident;
}

// Moves the chunks under a block that is being handed out to huge pages, if they are used again and again, and in full.
static void promote(Heap *heap, Block *block) {
    size_t first = page_after(heap, block + 1), end = page_of(heap, above(block));
    for (size_t page = first - first % CHUNK_PAGES; page < end; page += CHUNK_PAGES) {
        Chunk *chunk = &heap->chunks[page / CHUNK_PAGES];
        if (chunk->huge || ++chunk->reuses < 2 || !powerof2(chunk->reuses)) continue;
        unsigned char present[CHUNK_PAGES], all = 1;
        if (mincore(heap->base + (page << page_bits), CHUNK_PAGES << page_bits, present)) continue;
        for (int i = 0; i < CHUNK_PAGES; i++) all &= present[i];
        if (!all) continue;
        chunk->huge = true;
        advise(heap, page, CHUNK_PAGES, MADV_HUGEPAGE);
        // A chunk that holds nothing else needs no copy: its next write brings a huge page, on any kernel.
        advise(heap, page, CHUNK_PAGES, first <= page && page + CHUNK_PAGES <= end ? MADV_DONTNEED : MADV_COLLAPSE);
    }
}

static void *map(void *address, size_t size) {
    return mmap(address, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// Extends the heap so that it ends in a free block of at least `size`. No addresses are reserved ahead.
static Block *grow(Heap *heap, size_t size) {
    size_t chunk = (size_t)CHUNK_PAGES << page_bits, old = heap->size;
    Block *block = (Block *)(heap->base + old) - (old > 0);
    Block *last = old ? (Block *)((char *)block - block->size_before) : NULL;
    size_t more = roundup(size + sizeof(Block) - (last && last->free ? MIN(last->size, size) : 0), chunk);
    if ((old + more) >> span_bits) return NULL;
    size_t needed = (old + more) / chunk * sizeof(Chunk);
    if (needed > heap->chunks_size) {
        void *chunks = heap->chunks ? mremap(heap->chunks, heap->chunks_size, 2 * needed, MREMAP_MAYMOVE)
                                    : map(NULL, 2 * needed);
        if (chunks == MAP_FAILED) return NULL;
        heap->chunks = chunks, heap->chunks_size = 2 * needed;
    }
    void *added = map(heap->base + old, more);
    if (added != heap->base + old) {
        if (added != MAP_FAILED) munmap(added, more);
        return NULL;
    }
    heap->size = old + more;
    block->size = old ? more : more - sizeof(Block);
    return merge_and_enlist(heap, block);
}

// Blocks

static Block *take(Arena *arena, size_t size) {
    Heap *heap = &arena->heaps[size >= LARGE];
    Block *block = best_fit(heap, size);
    if (!block && !(block = grow(heap, size))) return NULL;
    delist(heap, block);
    size_t rest = block->size - size;
    if (rest > sizeof(Block)) {
        block->size = size;
        above(block)->size_before = size;
        enlist(heap, above(block), rest);
    }
    if (size >= LARGE) {
        uint8_t *history = &arena->history[class_of(size)];
        // A new size may be a replay buffer that is hardly written, and must not inherit resident pages.
        if (*history == NEW) release(arena, heap, block + 1, above(block));
        else *history = RECURS;
        if (*history == RECURS && use_huge_pages) promote(heap, block);
    }
    arena->live += block->size;
    arena->peak = MAX(arena->peak, arena->live);
    size_t added = mark(heap, page_of(heap, block), page_after(heap, above(block) + 1), true);
    if (added) {
        arena->resident += added;
        enforce_bound(arena);
        allowance -= added;
    }
    return block;
}

static void give_back(Arena *arena, Heap *heap, Block *block) {
    arena->live -= block->size;
    arena->trough = MIN(arena->trough, arena->live);
    uint8_t *history = &arena->history[class_of(block->size)];
    bool keep = allowance > 0 && (heap == arena->heaps || *history == RECURS);
    if (*history == NEW) *history = FREED;
    size_t page = (size_t)1 << page_bits;
    char *from = (char *)block - page, *to = (char *)(above(block) + 1) + page;
    block = merge_and_enlist(heap, block);
    if (!keep) release(arena, heap, MAX(from, (char *)(block + 1)), MIN(to, (char *)above(block)));
}

// What the hook calls

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

// Gives back all that is kept.
VISIBLE void cpulaunch_trim(void) {
    for (Arena *arena = arenas; arena < arenas + ARENAS; arena++) lock(arena), shrink(arena, 0), unlock(arena);
}

// Lets the arenas grow by so many bytes. Past that, or at 0, tensors are left to torch until the next call.
// Returns what was left of the last allowance.
VISIBLE int64_t cpulaunch_allow(int64_t bytes) {
    allowed_at = microseconds();
    int64_t left = atomic_exchange(&allowance, bytes);
    if (left > 0 && bytes <= 0) cpulaunch_trim();
    return left;
}

// For a timer that runs out when the hook has not looked at the memory for too long. It also runs out while the
// process is stopped, so the hook first gets a moment in which no job could use up the allowance.
VISIBLE void cpulaunch_trim_if_unwatched(void) {
    int64_t grace = MIN(MAX(allowance / 20000, 0), 500000);
    usleep(grace);
    if (microseconds() - allowed_at > 2 * grace) cpulaunch_trim();
}

// Gives back what has not been needed since the last call.
VISIBLE void cpulaunch_decay(void) {
    for (Arena *arena = arenas; arena < arenas + ARENAS; arena++) {
        lock(arena);
        arena->earlier_bound = 0;
        enforce_bound(arena);
        arena->earlier_bound = arena->peak + slack_of(arena);
        arena->peak = arena->trough = arena->live;
        unlock(arena);
    }
}

// From now on the calling thread shares pages only with threads that have said the same on its NUMA node.
VISIBLE void cpulaunch_stay_local(void) {
    unsigned cpu, node = 0;
    syscall(SYS_getcpu, &cpu, &node, NULL);
    thread.arena = 1 + node % (ARENAS - 1);
}

// After a fork, a kept page would be copied by whichever process reuses it.
static void before_fork(void) {
    for (Arena *arena = arenas; arena < arenas + ARENAS; arena++) lock(arena), shrink(arena, 0);
}

static void after_fork(void) {
    for (Arena *arena = arenas; arena < arenas + ARENAS; arena++) unlock(arena);
}

// Call once, before torch loads.
VISIBLE void cpulaunch_prepare(int huge_pages) {
    page_bits = __builtin_ctzl(getpagesize());
    use_huge_pages = huge_pages && page_bits == 12;
    // The kernel puts nothing halfway up to the libraries, whether its mappings grow down or up.
    uintptr_t halfway = (uintptr_t)arenas / 2;
    span_bits = 63 - __builtin_clzl(halfway / (4 * ARENAS));
    first_address = halfway >> span_bits << span_bits;
    for (uintptr_t i = 0; i < 2 * ARENAS; i++)
        arenas[i / 2].heaps[i % 2].base = (char *)(first_address + (i << span_bits));
    __register_atfork(before_fork, after_fork, after_fork, NULL);
}

// What torch calls

static void *aligned(size_t bytes) { return bytes ? aligned_alloc(ALIGNMENT, roundup(bytes, ALIGNMENT)) : NULL; }

static void find_torchs_own(void) {
    void *c10 = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD);
    torchs_free = c10 ? dlsym(c10, FREE_CPU) : (void *)free;
    torchs_alloc = c10 ? dlsym(c10, ALLOC_CPU) : (void *)aligned;
}

static Block *try_to_take(size_t bytes) {
    int64_t allowed = allowance;
    if (!bytes || allowed <= 0) return NULL;
    Arena *arena = &arenas[thread.arena];
    if (bytes >= (size_t)allowed) {
        lock(arena);
        size_t kept = arena->resident - arena->live;
        unlock(arena);
        if (bytes >= allowed + kept) return cpulaunch_allow(0), NULL;
    }
    size_t size = sizeof(Block) + roundup(bytes, ALIGNMENT);
    // With equal offsets in a page, a load from one tensor never seems to depend on the last store to another.
    if (size >= LARGE) size = roundup(size, 4096);
    // Threads that all make small tensors would queue here, where malloc has an arena for each.
    if (size >= LARGE) lock(arena);
    else if (thread.back_off) return thread.back_off--, NULL;
    else if (!try_lock(arena)) return thread.back_off = BACK_OFF, NULL;
    Block *block = take(arena, size);
    unlock(arena);
    if (allowance <= 0) cpulaunch_trim();
    return block;
}

VISIBLE void *alloc_cpu(size_t bytes) __asm__(ALLOC_CPU);
void *alloc_cpu(size_t bytes) {
    Block *block = try_to_take(bytes);
    if (block) return block + 1;
    if (!torchs_alloc) find_torchs_own();
    if (!allowed_at) cpulaunch_calls[0]++;
    return torchs_alloc(bytes);  // which throws torch's errors
}

VISIBLE void free_cpu(void *data) __asm__(FREE_CPU);
void free_cpu(void *data) {
    uintptr_t offset = (uintptr_t)data - first_address, index = offset >> span_bits;
    if (index < 2 * ARENAS) {
        Arena *arena = &arenas[index / 2];
        Heap *heap = &arena->heaps[index % 2];
        if ((size_t)((char *)data - heap->base) < heap->size) {
            lock(arena), give_back(arena, heap, (Block *)data - 1), unlock(arena);
            return;
        }
    }
    if (!torchs_free) find_torchs_own();
    if (!allowed_at) cpulaunch_calls[1]++;
    torchs_free(data);
}
