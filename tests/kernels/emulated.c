// Runs under an emulator, and calls a kernel of the library in argv[1] for each request on stdin.
// conftest.py writes the requests.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define PAGE 65536
#define MAX_WORDS 64
#define WORKGROUP 1

static void take(void *to, size_t size) {
  if (size && fread(to, size, 1, stdin) != 1) exit(0);
}

static int64_t whole_pages(int64_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

int main(int count, char **arguments) {
  void *library = dlopen(arguments[count - 1], RTLD_NOW);
  for (;;) {
    char name[32];
    int64_t words[MAX_WORDS], sizes[MAX_WORDS];  // a word with a size is a buffer
    take(name, sizeof name), take(words, sizeof words), take(sizes, sizeof sizes);
    for (int at = 0; at < MAX_WORDS; at++) {  // each ends where an unreadable page begins
      if (!sizes[at]) continue;
      char *end = (char *)mmap(0, whole_pages(sizes[at]) + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + whole_pages(sizes[at]);
      mprotect(end, PAGE, PROT_NONE);
      take(end - sizes[at], sizes[at]);
      words[at] = (int64_t)(end - sizes[at]);
    }
    void (*kernel)(const int64_t *) = dlsym(library, name);
    while (--words[WORKGROUP] >= 0) kernel(words);
    for (int at = 0; at < MAX_WORDS; at++) {
      if (!sizes[at]) continue;
      fwrite((char *)words[at], 1, sizes[at], stdout);
      munmap((char *)words[at] + sizes[at] - whole_pages(sizes[at]), whole_pages(sizes[at]) + PAGE);
    }
    fflush(stdout);
  }
}
