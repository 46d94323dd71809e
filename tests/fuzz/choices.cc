#include "tests/fuzz/choices.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>

#include "proto/wire.h"

namespace yonder::fuzz {

int Choices::Below(size_t bound) {
  if (rest_.empty()) return 0;
  const auto byte = static_cast<uint8_t>(rest_.front());
  rest_.remove_prefix(1);
  return static_cast<int>(byte % bound);
}

uint64_t Choices::Number() {
  const int kind = Below(256);
  if (kind < 160) return kind % 8;
  if (kind < 192) return Below(256);
  if (kind < 224) return (uint64_t{1} << Below(64)) - kind % 2;
  if (kind < 240) return 223 - kind;  // From -1 down.
  uint64_t number = 0;
  for (int i = 0; i < 8; ++i) number = number << 8 | Below(256);
  return number;
}

double Choices::Real() {
  const int kind = Below(4);
  if (kind == 0) return std::bit_cast<double>(Number());  // NaNs and subnormals, too.
  const auto whole = static_cast<double>(static_cast<int64_t>(Number()));
  return kind == 1 ? std::ldexp(whole, Below(256) - 128) : whole;
}

std::string_view Choices::Bytes() {
  const size_t size = Below(33);
  const std::string_view bytes = rest_.substr(0, size);
  rest_.remove_prefix(bytes.size());
  return bytes;
}

void Choices::Mutate(google::protobuf::Message& message) {
  using Field = google::protobuf::FieldDescriptor;
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const google::protobuf::Reflection& fields = *message.GetReflection();
  if (type.field_count() == 0) return;
  std::vector<const Field*> present;
  fields.ListFields(message, &present);
  const Field* field = present.empty() || Below(4) == 3 ? type.field(Below(type.field_count()))
                                                        : present[Below(present.size())];
  if (Below(16) == 15) return fields.ClearField(&message, field);

  const bool repeated = field->is_repeated();
  const auto put = [&](auto set, auto add, auto value) {
    (fields.*(repeated ? add : set))(&message, field, value);
  };
  using Fields = google::protobuf::Reflection;
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return put(&Fields::SetInt32, &Fields::AddInt32, static_cast<int32_t>(Number()));
    case Field::CPPTYPE_INT64:
      return put(&Fields::SetInt64, &Fields::AddInt64, static_cast<int64_t>(Number()));
    case Field::CPPTYPE_UINT32:
      return put(&Fields::SetUInt32, &Fields::AddUInt32, static_cast<uint32_t>(Number()));
    case Field::CPPTYPE_UINT64:
      return put(&Fields::SetUInt64, &Fields::AddUInt64, Number());
    case Field::CPPTYPE_FLOAT:  // The protocol has none.
    case Field::CPPTYPE_DOUBLE:
      return put(&Fields::SetDouble, &Fields::AddDouble, Real());
    case Field::CPPTYPE_BOOL:
      return put(&Fields::SetBool, &Fields::AddBool, Below(2) == 0);
    case Field::CPPTYPE_ENUM:
      return put(&Fields::SetEnumValue, &Fields::AddEnumValue, Below(40) - 1);
    case Field::CPPTYPE_STRING: {
      // Protobuf's parser lets only UTF-8 into a string.
      std::string text(Bytes());
      if (field->type() == Field::TYPE_STRING) text = wire::Presentable(text);
      return repeated ? fields.AddString(&message, field, text)
                      : fields.SetString(&message, field, text);
    }
    case Field::CPPTYPE_MESSAGE: {
      if (!repeated) return Mutate(*fields.MutableMessage(&message, field));
      const int size = fields.FieldSize(message, field);
      const int index = Below(size + 1);
      return Mutate(index == size ? *fields.AddMessage(&message, field)
                                  : *fields.MutableRepeatedMessage(&message, field, index));
    }
  }
}

std::vector<std::string> RandomSeeds(size_t bytes) {
  std::mt19937 random(bytes);
  std::vector<std::string> seeds(64, std::string(bytes, '\0'));
  for (std::string& seed : seeds) std::ranges::generate(seed, std::ref(random));
  return seeds;
}

}  // namespace yonder::fuzz
