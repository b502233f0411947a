#include "cuda/runtime/graph.h"

#include <memory>

namespace fusedops::cuda {
namespace {

// Lets this thread make and destroy graphs while another one is capturing, which would else spoil that capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { Driver::get().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { Driver::get().exchange_capture_mode(&mode_); }

 private:
  int mode_ = kCaptureRelaxed;
};

}  // namespace

bool Graph::can_launch_on(const Stream& stream) {
  const Driver& driver = Driver::get();
  int capture = 0;
  Context context = nullptr;
  return driver.capture_status(stream.handle(), &capture) == 0 && capture == 0 &&
         driver.stream_context(stream.handle(), &context) == 0 && stream.is_primary(context);
}

// A capture turns each early launch into the right kind of edge. The caller's stream may be the default one, which
// cannot be captured.
Graph::Graph(const std::vector<NotedLaunch>& launches, const Stream& stream) {
  constexpr const char* kDoing = "recording a run's launches";
  const Driver& driver = Driver::get();
  const RelaxedCapture relaxed;
  void *side = nullptr, *captured = nullptr;
  driver.check(driver.create_stream(&side, kStreamNonBlocking), kDoing);
  const std::unique_ptr<void, int (*)(void*)> side_owner(side, driver.destroy_stream);
  driver.check(driver.begin_capture(side, kCaptureRelaxed), kDoing);
  int status = 0;
  for (auto each = launches.begin(); each != launches.end() && status == 0; ++each)
    status = each->launch.submit(stream.card(), side, each->params.data());
  const int ending = driver.end_capture(side, &captured);
  const std::unique_ptr<void, int (*)(void*)> graph_owner(captured, driver.destroy_graph);
  driver.check(status != 0 ? status : ending, kDoing);
  driver.check(driver.instantiate(&executable_, captured, 0), kDoing);
}

// A launch of it that is still in flight goes on to its end.
Graph::~Graph() {
  const RelaxedCapture relaxed;
  Driver::get().destroy_executable(executable_);
}

void Graph::launch(const Stream& stream) const {
  const Driver& driver = Driver::get();
  driver.check(driver.launch_graph(executable_, stream.handle()), "replaying a run's launches");
}

}  // namespace fusedops::cuda
