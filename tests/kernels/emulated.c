// Runs under an emulator, and calls a kernel of the library in argv[1] for each request on stdin.
// conftest.py writes the requests.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define PAGE 65536
#define EIGHT(each, from) each(from), each(from + 1), each(from + 2), each(from + 3), each(from + 4), each(from + 5), each(from + 6), each(from + 7)
#define ALL(each) EIGHT(each, 0), EIGHT(each, 8), EIGHT(each, 16), EIGHT(each, 24), EIGHT(each, 32), EIGHT(each, 40), EIGHT(each, 48)
#define TYPE(at) int64_t
#define ARGUMENT(at) integers[at]

static void take(void *to, size_t size) {
  if (size && fread(to, size, 1, stdin) != 1) exit(0);
}

int main(int count, char **arguments) {
  void *library = dlopen(arguments[count - 1], RTLD_NOW);
  for (;;) {
    char name[32];
    int64_t buffers, integers[56], sizes[28];
    float floats[3];
    take(name, sizeof name), take(&buffers, 8), take(integers, sizeof integers), take(floats, sizeof floats);
    for (int at = 0; at < buffers; at++) {  // each ends where an unreadable page begins
      int64_t size = sizes[at] = integers[2 * at], length = (size + PAGE - 1) / PAGE * PAGE;
      char *memory = mmap(0, length + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      mprotect(memory + length, PAGE, PROT_NONE);
      take(memory + length - size, size);
      integers[2 * at] = (int64_t)memory, integers[2 * at + 1] = length - size;
    }
    // Floats have registers of their own, and a function ignores further integers.
    void (*kernel)(ALL(TYPE), float, float, float) = dlsym(library, name);
    for (int64_t *workgroup = &integers[2 * buffers + 1]; --*workgroup >= 0;) kernel(ALL(ARGUMENT), floats[0], floats[1], floats[2]);
    for (int at = 0; at < buffers; at++) {
      fwrite((char *)integers[2 * at] + integers[2 * at + 1], 1, sizes[at], stdout);
      munmap((char *)integers[2 * at], integers[2 * at + 1] + sizes[at] + PAGE);
    }
    fflush(stdout);
  }
}
