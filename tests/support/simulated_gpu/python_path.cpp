// Loaded into every process by LD_PRELOAD, this puts the simulation's folder first on PYTHONPATH.
// Setting PYTHONPATH once would not do, because recipes and tests replace it for their children.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void put_simulation_on_python_path() {
  const char* folder = getenv("SIMULATED_GPU_FOLDER");
  const char* path = getenv("PYTHONPATH");
  if (!folder || (path && strncmp(path, folder, strlen(folder)) == 0)) return;
  char* joined;
  if (!path || !*path) {
    setenv("PYTHONPATH", folder, 1);
  } else if (asprintf(&joined, "%s:%s", folder, path) >= 0) {
    setenv("PYTHONPATH", joined, 1);
    free(joined);
  }
}
