// One of the arrays that a shard keeps of a key: a number, or a row of them, for each unit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>

#include "common/growing_memory.hpp"
#include "gradwire/tensor.hpp"

namespace gradwire::store {

/// Copies share their contents and their size. New rows are unset.
class Column {
 public:
  Column(DType dtype, std::size_t rows, std::optional<std::size_t> width = {})
      : dtype_(dtype),
        width_(width),
        row_bytes_(width.value_or(1) * size_of(dtype)),
        shared_(std::make_shared<Shared>(rows, row_bytes_)) {}

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] std::optional<std::size_t> width() const { return width_; }
  [[nodiscard]] std::size_t row_bytes() const { return row_bytes_; }
  [[nodiscard]] std::size_t rows() const { return shared_->rows; }
  [[nodiscard]] bool has_room_for(std::size_t rows) const {
    return rows * row_bytes_ <= shared_->memory.bytes();
  }

  /// Addresses and views last until the next reserve.
  [[nodiscard]] std::byte* row(std::size_t index) const {
    return shared_->memory.data() + index * row_bytes_;
  }
  [[nodiscard]] std::byte* element(std::size_t index) const {
    return shared_->memory.data() + index * size_of(dtype_);
  }
  [[nodiscard]] std::int64_t* integers(std::size_t index) const {
    return reinterpret_cast<std::int64_t*>(row(index));
  }
  [[nodiscard]] TensorView view() const {
    Shape shape{static_cast<std::int64_t>(rows())};
    if (width_) shape.push_back(static_cast<std::int64_t>(*width_));
    return {.data = row(0), .dtype = dtype_, .shape = std::move(shape), .owner = shared_};
  }

  void reserve(std::size_t rows) const { shared_->memory.reserve(rows * row_bytes_); }
  /// Within what is reserved.
  void resize(std::size_t rows) const { shared_->rows = rows; }
  /// The last row takes its place.
  void remove(std::size_t index) const {
    const std::size_t last = --shared_->rows;
    if (index != last) std::memcpy(row(index), row(last), row_bytes_);
  }

 private:
  struct Shared {
    Shared(std::size_t count, std::size_t row_bytes) : rows(count), memory(count * row_bytes) {}

    std::size_t rows;
    GrowingMemory memory;
  };

  DType dtype_;
  std::optional<std::size_t> width_;
  std::size_t row_bytes_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace gradwire::store
