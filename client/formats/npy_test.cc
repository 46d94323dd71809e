// What NumPy cannot be made to write. tests/cli_formats_test.py covers what it can.

#include "yonder/npy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "proto/wire.h"

namespace yonder {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

std::string File(const std::string& header, const std::string& data) {
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header +
         data;
}

std::string File(const std::string& descr, const std::string& shape, const std::string& data) {
  return File("{'descr': '" + descr + "', 'fortran_order': False, 'shape': " + shape + ", }\n",
              data);
}

absl::StatusOr<Tensor> Parse(const std::string& file, std::optional<ElementType> void_type = {}) {
  return ParseNpy(wire::AsBytes(file), void_type);
}

std::string ErrorOf(const std::string& file, std::optional<ElementType> void_type = {}) {
  return std::string(Parse(file, void_type).status().message());
}

TEST(Npy, AcceptsHeadersFromOtherWriters) {
  const Tensor expected = Vector<uint8_t>({'a', 'b'});
  EXPECT_EQ(Parse(File("|u1", "(2L,)", "ab")).value(), expected);
  EXPECT_EQ(Parse(File(R"({"shape":(2),"fortran_order":True,"descr":"u1"})", "ab")).value(),
            expected);
}

TEST(Npy, MakesEveryTrueOne) {
  EXPECT_EQ(Parse(File("|b1", "(2,)", {0, 7})).value(), Vector<bool>({false, true}));
}

TEST(Npy, NeverGuessesTheTypeOfVoid) {
  const std::string file = File("<V2", "()", "ab");
  EXPECT_TRUE(absl::IsFailedPrecondition(Parse(file).status()));
  EXPECT_EQ(Parse(file, ElementType::kBF16).value().shape().type, ElementType::kBF16);
  EXPECT_THAT(ErrorOf(file, ElementType::kF16), HasSubstr("as NumPy saves bf16, and not f16"));
  EXPECT_THAT(ErrorOf(file, ElementType::kS4), HasSubstr("not s4"));
}

TEST(Npy, RefusesImpossibleSizesBeforeAllocating) {
  EXPECT_THAT(ErrorOf(File("<f4", "(1000000, 1000000)", "")), HasSubstr("truncated"));
  EXPECT_THAT(ErrorOf(File("<f4", "(4294967296, 4294967296)", "")), HasSubstr("overflows"));
  EXPECT_THAT(ErrorOf(File("<f4", "(-1,)", "")), HasSubstr("negative"));
  EXPECT_THAT(ErrorOf(File("<f4", "(99999999999999999999,)", "")), HasSubstr("64-bit"));
  EXPECT_THAT(ErrorOf(std::string("\x93NUMPY\x02\x00\xff\xff\xff\xff", 12)),
              HasSubstr("the most is"));
}

TEST(Npy, RefusesEveryPrefixAndAnyExcess) {
  const std::string file = File("<i2", "(2,)", "abcd");
  ASSERT_TRUE(Parse(file).ok());
  for (size_t size = 0; size < file.size(); ++size)
    EXPECT_FALSE(Parse(file.substr(0, size)).ok()) << size;
  EXPECT_THAT(ErrorOf(file + file), HasSubstr("several arrays"));
}

TEST(Npy, MutatedFilesGiveAnErrorOrDataFromTheFile) {
  const std::string original =
      File("{'descr': '>c8', 'fortran_order': True, 'shape': (2, 1, 3), }\n", std::string(48, 'x'));
  constexpr std::string_view kAlphabet = "0123456789,()'<>{}[ #Vfiu\x01\xff";
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string file = original;
    for (int edits = 1 + round % 3; edits > 0; --edits) {
      file[random() % file.size()] = kAlphabet[random() % kAlphabet.size()];
    }
    if (const auto tensor = Parse(file, ElementType::kS4); tensor.ok()) {
      ++accepted;
      ASSERT_LT(tensor->bytes().size(), file.size());
      ASSERT_EQ(tensor->bytes().size(), tensor->shape().byte_size());
    }
  }
  EXPECT_GT(accepted, 0);
}

class NpyFileTest : public testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder_); }
  void TearDown() override { fs::remove_all(folder_); }

  const fs::path folder_ = fs::path(testing::TempDir()) / "npy_file_test";
  const fs::path path_ = folder_ / "a.npy";
};

TEST_F(NpyFileTest, EveryTypeComesBackAsItself) {
  for (int number = 0; number < 64; ++number) {
    const Shape shape{static_cast<ElementType>(number), {3, 1}};
    if (!shape.Validate().ok()) continue;
    const std::vector<std::byte> ones(shape.byte_size(), std::byte{1});
    const Tensor tensor = Tensor::FromBytes(shape, ones).value();
    ASSERT_TRUE(WriteNpy(path_, tensor).ok());
    EXPECT_EQ(ReadNpy(path_, ElementType::kU2).value(), tensor);
  }
}

TEST_F(NpyFileTest, AFailedWriteLeavesTheOldFileAndNothingElse) {
  ASSERT_TRUE(WriteNpy(path_, Scalar(1.0f)).ok());

  rlimit usual;
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small = {1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = WriteNpy(path_, Vector(std::vector<float>(1000)));
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &usual), 0);
  std::signal(SIGXFSZ, handler);

  EXPECT_THAT(status.message(), HasSubstr("cannot write " + path_.string()));
  EXPECT_EQ(ReadNpy(path_).value(), Scalar(1.0f));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 1);
}

TEST_F(NpyFileTest, RewritingKeepsLinksAndPermissions) {
  ASSERT_TRUE(WriteNpy(path_, Scalar(1)).ok());
  const fs::perms mine = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(path_, mine);
  fs::create_symlink(path_, folder_ / "link.npy");
  ASSERT_TRUE(WriteNpy(folder_ / "link.npy", Scalar(2)).ok());
  EXPECT_EQ(ReadNpy(path_).value(), Scalar(2));
  EXPECT_EQ(fs::status(path_).permissions(), mine);
}

TEST_F(NpyFileTest, ErrorsNameThePath) {
  EXPECT_THAT(ReadNpy(path_).status().message(), HasSubstr("a.npy: No such file"));
  EXPECT_THAT(ReadNpy(folder_).status().message(), HasSubstr("npy_file_test: Is a directory"));
  EXPECT_THAT(WriteNpy(path_, Tensor()).message(), HasSubstr("a.npy: a token"));
}

}  // namespace
}  // namespace yonder
