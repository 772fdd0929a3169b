#pragma once

#include "binding/values.h"

namespace ft {

// A promise of `result()`, once `work` has run on a thread of Node's pool. Both are destroyed on
// the JavaScript thread.
class Task : public Napi::AsyncWorker {
 public:
  static Napi::Value start(Napi::Env env, std::function<void()> work,
                           std::function<Napi::Value()> result) {
    auto* task = new Task(env, std::move(work), std::move(result));
    task->Queue();
    return task->promise_.Promise();
  }

 private:
  Task(Napi::Env env, std::function<void()> work, std::function<Napi::Value()> result)
      : AsyncWorker(env), promise_(env), work_(std::move(work)), result_(std::move(result)) {}

  void Execute() override {
    try {
      work_();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  void OnOK() override {
    try {
      const Napi::Value result = result_();
      if (failure_) std::rethrow_exception(failure_);
      promise_.Resolve(result);
    } catch (const Napi::Error&) {
      throw;
    } catch (const std::exception& failure) {
      promise_.Reject(to_javascript(Env(), failure).Value());
    }
  }

  Napi::Promise::Deferred promise_;
  std::function<void()> work_;
  std::function<Napi::Value()> result_;
  std::exception_ptr failure_;
};

}  // namespace ft
