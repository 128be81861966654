#include "settings.h"

#include <cmath>
#include <cstdlib>

#include "../error.h"

Settings settings;

namespace {

constexpr Architecture ARCHITECTURES[] = {{70, 96, 80},  {75, 64, 40},   {80, 163, 108},  {86, 99, 82},
                                          {89, 99, 128}, {90, 227, 132}, {100, 227, 148}, {120, 99, 170}};

const char* setting(const char* name, const char* otherwise) {
  const char* value = getenv(format("SIMULATED_CUDA_%s", name).c_str());
  return value && *value ? value : otherwise;
}

Architecture architecture_named(const char* name) {
  for (const Architecture& each : ARCHITECTURES)
    if (format("sm_%d", each.number) == name) return each;
  fail(INVALID_VALUE, "the architecture %s is not known", name);
}

}  // namespace

void read_settings() {
  settings.architecture = architecture_named(setting("ARCH", "sm_80"));
  settings.cards = std::min(atoi(setting("CARDS", "2")), MAX_CARDS);
  settings.memory = atof(setting("MEMORY", "24")) * (1 << 30);
  settings.ptx_version = std::lround(atof(setting("PTX", "8.8")) * 10);
  settings.backwards = setting("BACKWARDS", nullptr);
  if (settings.log) fclose(settings.log);
  const char* path = setting("LOG", nullptr);
  settings.log = path ? fopen(path, "ae") : nullptr;
  if (path && !settings.log) fail(INVALID_VALUE, "cannot write the log %s", path);
}
