// Ordering, events, failure, cancelling and flow control.
#include <thread>

#include "tests/support.h"

namespace yonder::test {
namespace {

using Streams = ClientTest;

TEST_F(Streams, ReaderOnAnotherStreamWaitsForTheDefinitionAlone) {
  const Executable step = Must(client.Compile(Step()));
  const Stream other = client.NewStream();
  Blockage blockage(stream);
  const Buffer late = stream.Upload(Int(2));
  EXPECT_EQ(IntIn(other.Launch(step, {Int(1), Int(1)})[0]), 4);

  const Future<Tensor> result = other.Launch(step, {late, late})[0].Download();
  EXPECT_TRUE(Fails(result.Await(absl::Milliseconds(10)), kDeadlineExceeded));
  blockage.Release();
  EXPECT_EQ(IntIn(Must(result)), 8);
}

TEST_F(Streams, WaitBindsToTheLastRecordBeforeIt) {
  const Stream waiter = client.NewStream();
  const Event start = client.NewEvent();
  const Event event = client.NewEvent();
  EXPECT_TRUE(Fails(event.Ready(), kFailedPrecondition, "never been recorded"));
  waiter.Wait(event);
  EXPECT_TRUE(Fails(waiter.Synchronize(), kFailedPrecondition, "never been recorded"));

  stream.Record(start);
  Blockage first(stream);
  stream.Record(event);
  waiter.Wait(event);
  const Future<> waited = waiter.Synchronize();
  const Future<absl::Duration> elapsed = event.ElapsedSince(start);
  Blockage second(stream);
  stream.Record(event);
  EXPECT_FALSE(Must(event.Query()));
  EXPECT_FALSE(waited.IsReady());

  first.Release();
  Must(waited);
  EXPECT_GT(Must(elapsed), absl::ZeroDuration());
  EXPECT_FALSE(Must(event.Query()));
  second.Release();
  Must(event.Ready());
  EXPECT_TRUE(Must(event.Query()));
}

TEST_F(Streams, FailurePoisonsItsReadersAndNothingElse) {
  const Executable step = Must(client.Compile(Step()));
  // The daemon finds the first of these failures, and the client the second.
  for (const bool local : {false, true}) {
    const Buffer poisoned =
        local ? stream.Fill({-1}, Int(0)) : stream.Launch(step, {Int(1), Pattern(3)})[0];
    const absl::Status error = StatusOf(poisoned.Ready());
    ASSERT_TRUE(Fails(error, kInvalidArgument, local ? "negative" : "s32[3]"));
    const Stream other = client.NewStream();
    EXPECT_EQ(StatusOf(other.Launch(step, {poisoned, Int(1)})[0].Download()), error);
    EXPECT_EQ(StatusOf(other.Synchronize()), error);
    EXPECT_EQ(IntIn(stream.Launch(step, {Int(1), Int(1)})[0]), 4);

    const Event event = client.NewEvent();
    stream.Record(event);
    stream.Call([] { return absl::AbortedError("a later error"); });
    EXPECT_EQ(StatusOf(event.Ready()), error);
    EXPECT_EQ(StatusOf(event.Query()), error);
    EXPECT_EQ(StatusOf(stream.Synchronize()), error);
    Must(stream.Synchronize());
  }
}

TEST_F(Streams, FunctionsRunInOrderAndTheirExceptionsAreErrors) {
  std::vector<int> order;
  for (int i = 0; i < 3; ++i) {
    stream.Call([&order, i] {
      order.push_back(i);
      return absl::OkStatus();
    });
  }
  const Future<> thrown = stream.Call([]() -> absl::Status { throw std::runtime_error("oops"); });
  EXPECT_TRUE(Fails(thrown, kUnknown, "oops"));
  EXPECT_EQ(order, (std::vector{0, 1, 2}));
}

TEST_F(Streams, FunctionThatWaitsForLaterWorkGetsAnErrorAndNotAHang) {
  const Stream other = client.NewStream();
  const Event event = client.NewEvent();
  Must(stream.Call([&] {
    EXPECT_TRUE(Fails(stream.Synchronize(), kFailedPrecondition, "ordered after"));
    EXPECT_TRUE(Fails(other.Copy(stream.Upload(Int(1))).Download(), kFailedPrecondition));
    stream.Record(event);
    const Stream third = client.NewStream();
    third.Wait(event);
    EXPECT_TRUE(Fails(third.Upload(Pattern(1 << 18)).Download(), kFailedPrecondition));
    stream.Assign(Own("v"), stream.Upload(Int(2)));
    EXPECT_TRUE(Fails(client.NewStream().Read(Own("v")).Download(), kFailedPrecondition));
    EXPECT_EQ(IntIn(client.NewStream().Upload(Int(3))), 3);
    return absl::OkStatus();
  }));
  Must(other.Synchronize());
}

TEST_F(Streams, CallbacksMayBlockAndUseTheClient) {
  constexpr int kCallbacks = 20;
  const auto all_running = std::make_shared<Gate>(kCallbacks);
  const auto all_done = std::make_shared<Gate>(kCallbacks);
  Blockage blockage(stream);
  for (int i = 0; i < kCallbacks; ++i) {
    stream.Upload(Int(i)).Download().OnReady([=, this](const absl::StatusOr<Tensor>& tensor) {
      all_running->CountDown();
      Must(all_running->Wait());
      EXPECT_EQ(IntIn(stream.Upload(Must(tensor))), i);
      all_done->CountDown();
    });
  }
  blockage.Release();
  Must(all_done->Wait());
}

TEST_F(Streams, ManyThreadsShareOneClient) {
  const Executable step = Must(client.Compile(Step()));
  std::vector<std::jthread> threads(4);
  for (int t = 0; std::jthread& thread : threads) {
    thread = std::jthread([&, seed = t++] {
      const Stream own = client.NewStream();
      Buffer value = stream.Upload(Int(seed));
      int32_t expected = seed;
      for (int i = 0; i < 300; ++i) {
        value = (i % 2 == 0 ? own : stream).Launch(step, {value, Int(i)})[0];
        expected = StepOnHost(expected, i);
      }
      EXPECT_EQ(IntIn(value), expected);
    });
  }
}

class Cancelling : public ClientTest {
 protected:
  // Returns once the program has begun.
  Launch StartLooping(const Stream& on, absl::Duration timeout = absl::InfiniteDuration()) {
    const auto begun = std::make_shared<Gate>();
    LaunchOptions options = {.timeout = timeout};
    options.host.OnAnyRecv([](const HostMessage&) { return absl::OkStatus(); });
    options.host.OnAnySend([begun](const HostRequest&) {
      begun->CountDown();
      return Int(3);
    });
    const Launch launch = on.Launch(loop, {}, options);
    if (timeout == absl::InfiniteDuration()) Must(begun->Wait());
    return launch;
  }

  const Executable loop = Must(client.Compile(EndlessLoop()));
};

TEST_F(Cancelling, StopsARunningLoopAndSparesWhatFollows) {
  const Launch launch = StartLooping(stream);
  const Buffer later = stream.Upload(Int(1));
  launch.Cancel();
  EXPECT_TRUE(Fails(launch[0].Download(), kCancelled));
  EXPECT_EQ(IntIn(later), 1);
}

TEST_F(Cancelling, CoversOneStreamOrTheWholeClientUpToTheCall) {
  const Stream other = client.NewStream();
  const Launch first = StartLooping(stream);
  const Launch second = StartLooping(other);
  const Buffer queued = stream.Upload(Pattern(1 << 20));
  stream.Cancel();
  const Buffer spared = stream.Upload(Int(1));
  EXPECT_TRUE(Fails(first.Done(), kCancelled));
  EXPECT_TRUE(Fails(queued.Ready(), kCancelled));
  EXPECT_EQ(IntIn(spared), 1);
  EXPECT_FALSE(second.Done().IsReady());
  client.Cancel();
  EXPECT_TRUE(Fails(second.Done(), kCancelled));
}

TEST_F(Cancelling, ComesWithATimeout) {
  EXPECT_TRUE(Fails(StartLooping(stream, absl::Milliseconds(50)).Done(), kDeadlineExceeded));
}

TEST_F(Cancelling, ComesWithTheEndOfTheSession) {
  const Launch launch = StartLooping(stream);
  client.Close();
  EXPECT_TRUE(Fails(launch.Done(), kCancelled, "closed"));
  EXPECT_TRUE(Fails(stream.Upload(Int(1)).Download(), kFailedPrecondition, "closed"));
  EXPECT_TRUE(Fails(client.Compile(Step()), kFailedPrecondition, "closed"));
}

class FlowControl : public ClientTest {
 protected:
  FlowControl() : ClientTest(CrampedDaemon()) {}

  // Queues far more launches than the stream has credits.
  Buffer Flood(int launches = 50) {
    Buffer value = stream.Upload(Int(0));
    for (int i = 0; i < launches; ++i) value = stream.Launch(step, {Int(1), value})[0];
    return value;
  }

  const Executable step = Must(client.Compile(Step()));
};

TEST_F(FlowControl, DeepPipelineStaysUnderEveryLimit) {
  Blockage blockage(stream);
  const Buffer result = Flood(2000);
  std::vector<Future<Tensor>> downloads(200);
  for (auto& download : downloads) download = stream.Upload(Pattern(1000)).Download();
  blockage.Release();
  EXPECT_EQ(IntIn(result), 6000);
  for (const auto& download : downloads) EXPECT_EQ(Must(download), Pattern(1000));
  Must(stream.Synchronize());
}

TEST_F(FlowControl, FullStreamHoldsUpNoOther) {
  const Stream other = client.NewStream();
  const Executable increment = Must(client.Compile(Increment(1, /*aliased=*/true)));
  const Buffer shared = other.Upload(Pattern(1, 10));
  Must(other.Assign(Own("v"), other.Upload(Int(7))));

  Blockage blockage(stream);
  const Buffer early = stream.Upload(Int(5));
  const Buffer flooded = Flood();
  const Buffer held_copy = stream.Copy(shared);
  const Buffer held_read = stream.Read(Own("v"));
  std::vector<Future<Tensor>> downloads(20);
  for (auto& download : downloads) download = early.Download();

  EXPECT_EQ(Must(other.Launch(increment, {Donate(shared)})[0].Download()), Pattern(1, 11));
  EXPECT_EQ(IntIn(other.Read(Own("v"))), 7);
  const Future<> assigned = other.Assign(Own("v"), other.Upload(Int(8)));
  blockage.Release();
  Must(assigned);
  EXPECT_EQ(Must(held_copy.Download()), Pattern(1, 10));
  EXPECT_EQ(IntIn(held_read), 7);
  EXPECT_EQ(IntIn(flooded), 150);
  for (const auto& download : downloads) EXPECT_EQ(IntIn(Must(download)), 5);
}

TEST_F(FlowControl, CommandsThatAreStillInTheClientCanBeCancelledAndTimeOut) {
  Blockage blockage(stream);
  const Buffer flooded = Flood();
  const Launch cancelled = stream.Launch(step, {Int(1), Int(1)});
  const Future<Tensor> download = cancelled[0].Download();
  const Launch timed = stream.Launch(step, {Int(1), Int(1)}, {.timeout = absl::Milliseconds(20)});
  cancelled.Cancel();
  EXPECT_TRUE(Fails(download, kCancelled));
  EXPECT_TRUE(Fails(timed.Done(), kDeadlineExceeded, "queued"));
  blockage.Release();
  EXPECT_EQ(IntIn(flooded), 150);
  EXPECT_TRUE(Fails(stream.Synchronize(), kCancelled));

  Blockage again(stream);
  const Buffer dropped = Flood();
  stream.Cancel();
  EXPECT_TRUE(Fails(dropped.Download(), kCancelled));
  EXPECT_TRUE(Fails(stream.Synchronize(), kCancelled));
  EXPECT_EQ(IntIn(Flood()), 150);
}

using Sending = ClientTest;

TEST_F(Sending, CommandsLeaveThoughTheUsualWaitDoesNotFollow) {
  for (int round = 0; round < 20; ++round) {
    for (int i = 0; i < 5; ++i) Must(stream.Synchronize());
    const auto ran = std::make_shared<Gate>();
    stream.Synchronize().OnReady([ran](const absl::Status&) { ran->CountDown(); });
    Must(ran->Wait());
  }
}

}  // namespace
}  // namespace yonder::test
