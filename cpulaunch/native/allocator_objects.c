// Keeps the small C++ objects that torch makes and deletes with each tensor. glibc caches seven of a size, and the
// graph of one step has hundreds.
//
// They stay malloc's own blocks, so any code may free them. Only torch's libraries are linked to these functions:
// a global `operator new` would also take the place of another library's own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>

enum { CLASSES = 64, MOST_BYTES = 512 << 10 };

static pthread_t owner;  // the one thread that is served, so that no lock is needed
static void *lists[CLASSES];
__attribute__((visibility("default"))) size_t cpulaunch_object_bytes;
static void *(*usual_new)(size_t);
static void (*usual_delete)(void *);

static size_t size_of(size_t class) { return 16 * class + 8; }  // what glibc rounds up to

static void *new_object(size_t bytes) {
    if (bytes > size_of(CLASSES - 1) || pthread_self() != owner) return usual_new(bytes);
    size_t class = bytes < size_of(1) ? 1 : (bytes + 7) / 16;
    void **object = lists[class];
    if (!object) return usual_new(size_of(class));
    lists[class] = *object, cpulaunch_object_bytes -= size_of(class);
    return object;
}

static void delete_object(void *object) {
    size_t class = pthread_self() == owner ? (malloc_usable_size(object) - 8) / 16 : CLASSES;
    if (!class || class >= CLASSES || cpulaunch_object_bytes + size_of(class) > MOST_BYTES) return usual_delete(object);
    *(void **)object = lists[class];
    atomic_signal_fence(memory_order_release);  // another thread may fork here
    lists[class] = object, cpulaunch_object_bytes += size_of(class);
}

// Leaves alone a library whose table is read-only, and any entry that is not libstdc++'s.
static void relink(void *library, void *sized_delete) {
    struct link_map *map;
    ElfW(Addr) tags[DT_NUM] = {0};
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map)) return;
    for (const ElfW(Dyn) *tag = map->l_ld; tag->d_tag != DT_NULL; tag++) {
        if (tag->d_tag == DT_BIND_NOW || (tag->d_tag == DT_FLAGS_1 && tag->d_un.d_val & DF_1_NOW)) return;
        if (tag->d_tag < DT_NUM) tags[tag->d_tag] = tag->d_un.d_ptr;
    }
    if (tags[DT_FLAGS] & DF_BIND_NOW || tags[DT_PLTREL] != DT_RELA || tags[DT_JMPREL] < map->l_addr) return;
    const ElfW(Rela) *calls = (void *)tags[DT_JMPREL];
    for (size_t i = 0; i < tags[DT_PLTRELSZ] / sizeof *calls; i++) {
        void **entry = (void **)(map->l_addr + calls[i].r_offset);
        if (*entry == usual_new) *entry = new_object;
        else if (*entry == usual_delete || *entry == sized_delete) *entry = delete_object;
    }
}

static void *loaded(const char *name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

// Call once torch is loaded, from the thread that will train.
__attribute__((visibility("default"))) void cpulaunch_keep_objects(void) {
    void *standard = loaded("libstdc++.so.6"), *global = dlsym(RTLD_DEFAULT, "_ZdlPv");
    if (!standard) return;
    owner = pthread_self(), usual_new = dlsym(standard, "_Znwm"), usual_delete = dlsym(standard, "_ZdlPv");
    void *sized_delete = dlsym(standard, "_ZdlPvm");
    if (!usual_new || !usual_delete || !sized_delete || (global && global != usual_delete)) return;
    const char *torchs[] = {"libc10.so", "libtorch_cpu.so", "libtorch_python.so"};
    for (int i = 0; i < 3; i++) relink(loaded(torchs[i]), sized_delete);
}
