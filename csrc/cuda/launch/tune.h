#pragma once
#include <cstdlib>
inline int tune(const char* name, int value) { const char* s = std::getenv(name); return s && *s ? std::atoi(s) : value; }
