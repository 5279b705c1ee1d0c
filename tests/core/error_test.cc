#include "verglas/error.h"

#include <gtest/gtest.h>

namespace verglas::test {
namespace {

TEST(Concat, PrintsAsAStreamDoes) {
  const char* pointer = "b";
  EXPECT_EQ(concat(), "");
  EXPECT_EQ(concat("a", pointer, std::string("c"), std::string_view("d"), 'e', DType::bfloat16), "abcdebfloat16");
  EXPECT_EQ(concat(0, -1, 2U, INT64_MIN, ' ', UINT64_MAX), "0-12-9223372036854775808 18446744073709551615");
  EXPECT_EQ(concat(0.5, true, Dims{1, 2}, std::hex, 255), "0.51[1, 2]ff");
}

}  // namespace
}  // namespace verglas::test
