// ps-lite's Environment: variables that the program sets, and that override the process's
// environment.
#ifndef PS_INTERNAL_ENV_H_
#define PS_INTERNAL_ENV_H_

#include "pslite/status.h"

#include <cstdlib>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace ps {

class Environment {
public:
  PSLITE_API static std::shared_ptr<Environment> _GetSharedRef() {
    static const auto *const instance = new std::shared_ptr<Environment>(new Environment());
    return *instance;
  }

  static Environment *Get() {
    return _GetSharedRef().get();
  }

  // Replaces all earlier variables. Call it before Start, while no other thread reads them.
  static Environment *Init(const std::unordered_map<std::string, std::string> &variables) {
    Get()->variables_ = variables;
    return Get();
  }

  // Returns the value given to Init, or else the value in the environment, or else null.
  const char *find(const char *name) const {
    const auto found = variables_.find(name);
    return found == variables_.end() ? getenv(name) : found->second.c_str();
  }

  // Returns `overrides` and the other variables from Init that are settings of the library, each as
  // "NAME=value".
  std::vector<std::string> settings(std::unordered_map<std::string, std::string> overrides) const {
    overrides.insert(variables_.begin(), variables_.end());
    std::vector<std::string> settings;
    for (const auto &variable : overrides) {
      std::string setting = variable.first + '=' + variable.second;
      for (const char *prefix : {"DMLC_", "PSLITE_", "PS_", "BYTEPS_", "PORT="})
        if (setting.rfind(prefix, 0) == 0)
          settings.push_back(setting);
    }
    return settings;
  }

private:
  Environment() = default;

  std::unordered_map<std::string, std::string> variables_;
};

} // namespace ps

#endif
