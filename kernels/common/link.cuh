// How code that serves both as a launch and as a phase of persistent/step.cu gets its inputs and passes on its results.
// It takes a link: `BetweenLaunches`, or the `Exchange` of persistent/exchange.cuh.
#pragma once

#include "common/kernel.cuh"

struct PlainRead {
  template <class V>
  DEVICE V operator()(const V* from) const {
    return *from;
  }
};

struct BetweenLaunches {
  // `load(read)` loads inputs from the tensor at the first argument, each by `read(address)`. It may be called again.
  template <class Load>
  DEVICE static void receive(const void*, Load load) {
    await_previous();
    PlainRead read;
    load(read);
  }

  template <class W>
  DEVICE static void send(W* to, W value) {
    *to = value;
  }
};
