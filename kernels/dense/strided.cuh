// The parameters of the kernels that take operands of any stride and alignment.
#pragma once

#include "common/axes.cuh"
#include "dense/tile.cuh"

struct Operands {
  Operand a, b;
  i64 k;
  Axes<2> batches;

  DEVICE void select(int batch, Operand& left, Operand& right) const {
    i64 offsets[2];
    batches.locate(batch, offsets);
    left = a, right = b;
    left.data += offsets[0];
    right.data += offsets[1];
  }
};
