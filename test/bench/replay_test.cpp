// Reading layer profiles, scaling them, and the ideal schedule.
#include <gmock/gmock.h>

#include "bench/replay/model.hpp"
#include "bench/replay/profile.hpp"
#include "gradwire/error.hpp"

namespace gradwire::bench {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

const std::string kHeader = "tensor,elements,forward_macs\n";

TEST(Profile, ReadsWhatSpreadsheetsAndPeopleWrite) {
  const Profile expected = {{"a", 1728, 86'700'000}, {"b", 64, 0}};
  for (const std::string& text : std::vector<std::string>{
           kHeader + "a,1728,86700000\nb,64,0\n",
           "\xEF\xBB\xBFtensor,elements,forward_macs\r\na,1728,86700000\r\nb,64,0",
           "tensor,elements,forward_macs\ra,1728,86700000\rb,64,0\r",
           "My model, v2\n\n# a \"note\n" + kHeader + " a , 1728.0 ,8.67E+07,\n,,\nb,64,0\n",
           kHeader + "\"a\",\"1,728\",\"86,700,000\"\nb,64,0\n",
           "sep=;\nTensor;Elements;Forward MACs\na;1.728;8,67E+07\nb;64,0;0\n",
           "forward_macs\tnote\ttensor\telements\n86 700 000\t\"x\t\"\"\"\ta\t1728\n0\t\tb\t64\n",
       }) {
    EXPECT_EQ(parse_profile(text), expected) << text;
  }
}

TEST(Profile, RefusesWithTheLineAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "no line is a CSV header with the columns tensor, elements, forward_macs"},
      {"a,1,1\n", "no line is a CSV header"},
      {"tensor,elements,elements,forward_macs\n", "line 1: there are two columns named elements"},
      {kHeader, "line 1: no tensor with elements follows"},
      {kHeader + "a,1,0\n", "forward_macs is 0 in every row"},
      {kHeader + "a,1,1\n\nb,many,1\n", "line 4: elements is 'many'"},
      {kHeader + "a,-1,1\n", "line 2: elements is '-1'"},
      {kHeader + "a,1.5,1\n", "line 2: elements is '1.5'"},
      {kHeader + "a,1,\n", "line 2: forward_macs is ''"},
      {kHeader + "a,1,nan\n", "line 2: forward_macs is 'nan'"},
      {kHeader + "a,64.000,1\n", "may mean 64 or 64000"},
      {kHeader + "a,1\n", "line 2: expected 3 fields like the header, not 2"},
      {kHeader + "a,1,728,5\n", "line 2: expected 3 fields like the header, not 4"},
      {kHeader + ",1,1\n", "line 2: the tensor has no name"},
      {kHeader + "\"a,1,1\nb,1,1\n", "line 2: a quote is never closed"},
      {kHeader + "a,1,1\nTotal,1,1\n", "line 3: 'Total' looks like a row of totals"},
      {kHeader + "a,1,1\nGrand Total,2,2\n", "line 3: 'Grand Total' looks like"},
      {kHeader + "a,1,1\nTotal:,2,2\n", "line 3: 'Total:' looks like"},
      {kHeader + "total_proj,1,1\nsum.weight,2,3\nc,4,0\nGesamt,7,4\n",
       "line 5: 'Gesamt' looks like"},
      {std::string("\xFF\xFEt\0", 4), "UTF-16"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { parse_profile(each.first); },
                ThrowsMessage<InvalidArgument>(HasSubstr(each.second)));
  }
}

TEST(Model, ScalesSizesAndSharesOutTheCompute) {
  const Profile profile = {{"a", 1, 1}, {"a", 999, 3}};
  const Model model = scale_profile(profile, 100, 12);
  EXPECT_NE(model[0].name, model[1].name);
  EXPECT_EQ(model[0].elements, 1U);
  EXPECT_EQ(model[1].elements, 100U);
  EXPECT_DOUBLE_EQ(model[0].forward_seconds, 1);
  EXPECT_DOUBLE_EQ(model[1].backward_seconds, 6);
  EXPECT_EQ(total_elements(scale_profile(profile, 0, 12)), 1000U);
}

TEST(IdealSchedule, LetsAnEarlierLayerInterruptALaterOne) {
  // b is sent from 2 to 4, a from 4 to 5, the rest of b until 13. a's forward pass hides in that.
  const Model model = {{"a", 1, 1, 2}, {"b", 10, 1, 2}};
  EXPECT_DOUBLE_EQ(ideal_step_seconds(model, 1, true), 14);
  EXPECT_DOUBLE_EQ(ideal_step_seconds(model, 1, false), 15);
  EXPECT_DOUBLE_EQ(ideal_step_seconds(model, 0, true), 6);
}

TEST(IdealSchedule, OfTheStandardReplaysOnOneGigabit) {
  const auto milliseconds = [](const std::string& name) {
    const Model model =
        scale_profile(load_profile(name), kStandardElements, kStandardComputeSeconds);
    return ideal_step_seconds(model, sizeof(float) / 119.5e6, true) * 1e3;
  };
  // From a separate simulation.
  EXPECT_NEAR(milliseconds("vgg19"), 502, 1);
  EXPECT_NEAR(milliseconds("resnet50"), 502, 1);
  EXPECT_NEAR(milliseconds("gpt2"), 668, 1);
}

}  // namespace
}  // namespace gradwire::bench
