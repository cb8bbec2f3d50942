/* Loads a module as Python does, with its symbols kept to itself, and calls it. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    void *module = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
    if (!module) {
        fprintf(stderr, "%s\n", argc == 2 ? dlerror() : "usage: import MODULE");
        return 1;
    }
    ((void (*)(void))dlsym(module, "open_default"))();
    return 0;
}
