#include "rig.h"

int main() {
  for (const auto& [name, test] : ascend_kv::tests()) {
    test();
    std::printf("passed %s\n", name.c_str());
    std::fflush(stdout);
  }
}
