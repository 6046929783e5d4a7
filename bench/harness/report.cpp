#include "bench/harness/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <set>

namespace gradwire::bench {
namespace {

using Json = nlohmann::ordered_json;

std::string to_text(const Cell& cell) {
  if (const auto* text = std::get_if<std::string>(&cell.value)) return *text;
  const auto& number = std::get<std::optional<double>>(cell.value);
  return number ? fmt::format("{:.{}f}", *number, cell.decimals) : "-";
}

Json to_json(const Cell& cell) {
  constexpr double kLargestExactInteger = 0x1p53;
  if (const auto* text = std::get_if<std::string>(&cell.value)) return *text;
  const auto& number = std::get<std::optional<double>>(cell.value);
  if (!number) return nullptr;
  if (*number == std::floor(*number) && std::abs(*number) <= kLargestExactInteger) {
    return static_cast<std::int64_t>(*number);
  }
  return *number;
}

template <class Text>
std::string line(const Row& row, Text text) {
  std::string result;
  for (const Cell& cell : row) {
    if (cell.heading.empty()) continue;
    const std::size_t width = std::max({cell.width, cell.heading.size(), cell.unit.size() + 2});
    result += fmt::format(" {:>{}}", text(cell), width);
  }
  return result.erase(result.find_last_not_of(' ') + 1);
}

std::string unit_in_brackets(const Cell& cell) {
  return cell.unit.empty() ? "" : fmt::format("({})", cell.unit);
}

void print(std::string_view margin, std::string_view text) {
  fmt::print("{}{}\n", margin, text);
  std::fflush(stdout);
}

}  // namespace

Report::Report(std::vector<std::string> command_line, bool prints)
    : command_line_(std::move(command_line)), prints_(prints) {}

void Report::describe(const Info& info) {
  info_ = info;
  const std::size_t hosts = std::set(info.hosts.begin(), info.hosts.end()).size();
  note(fmt::format("gradwire {}, {} rank{} on {} host{}, {}", info.version, info.hosts.size(),
                   info.hosts.size() == 1 ? "" : "s", hosts, hosts == 1 ? "" : "s", info.simd));
}

void Report::note(std::string_view text) const {
  if (prints_) print("# ", text);
}

void Report::add(Row row) {
  if (!prints_) return;
  std::string headings = line(row, [](const Cell& cell) { return cell.heading; });
  if (headings != headings_) {
    print("#", headings);
    print("#", line(row, unit_in_brackets));
    headings_ = std::move(headings);
  }
  print(" ", line(row, to_text));
  rows_.push_back(std::move(row));
}

std::string Report::json() const {
  Json document;
  document["command_line"] = command_line_;
  if (info_) {
    document["version"] = info_->version;
    document["mpi_library"] = info_->mpi_library;
    document["simd"] = info_->simd;
    document["hosts"] = info_->hosts;
    for (const auto& [name, state] : info_->backends) document["backends"][name] = state;
    for (const auto& [name, value] : info_->settings) document["settings"][name] = value;
  }
  Json& results = document["results"] = Json::array();
  for (const Row& row : rows_) {
    Json& result = results.emplace_back(Json::object());
    for (const Cell& cell : row) result[cell.key] = to_json(cell);
  }
  // A file's name need not be UTF-8.
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace gradwire::bench
