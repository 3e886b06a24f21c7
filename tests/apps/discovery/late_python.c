// late_python LIBRARY PYTHON ARG...: runs no runtime until a line comes, then loads libpython and runs as PYTHON.
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    puts("ready");
    fflush(stdout);
    for (char byte = 0; byte != '\n' && read(0, &byte, 1) == 1;) {}

    void *library = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    int (*python)(int, char **) = dlsym(library, "Py_BytesMain");
    return python(argc - 2, argv + 2);
}
