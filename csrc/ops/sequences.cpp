#include "ops/sequences.h"

#include "common/attention.h"

namespace fusedops::ops {
namespace {

void require_ints(const Call& call, Operand& operand, bool has_shape, const char* layout) {
  call.require_on_device(operand);
  call.require(operand.type == ScalarType::Int, operand.name, " is ", type_name(operand.type), ", but must be int32");
  call.require(has_shape, operand.name, " has shape ", operand.sizes, ", but must be ", layout);
  if (!operand.last_axis_is_dense()) operand = call.dense_copy(operand);
}

}  // namespace

void check_offsets(const Call& call, Operand& offsets, int tokens, Longest longest) {
  require_ints(call, offsets, offsets.rank() == 1 && offsets.size(0) >= 1, "[sequences + 1]");
  if (call.on_gpu()) return;
  const int* at = ints_of(offsets);
  call.require(at[0] == 0, offsets.name, " starts at ", at[0], ", but must start at 0");
  for (Index i = 1; i < offsets.size(0); ++i) {
    call.require(at[i] >= at[i - 1], offsets.name, " falls from ", at[i - 1], " to ", at[i], " at index ", i);
    call.require(at[i] <= tokens, offsets.name, " reaches ", at[i], ", but there are only ", tokens, " tokens");
    call.require(at[i] - at[i - 1] <= longest.tokens, longest.name, " is ", longest.tokens, ", but sequence ", i - 1,
                 " has ", at[i] - at[i - 1], " tokens");
  }
}

void check_counts(const Call& call, Operand& counts, int sequences) {
  require_ints(call, counts, counts.rank() == 1, "[sequences]");
  call.require_shape(counts, {sequences});
  for (int i = 0; !call.on_gpu() && i < sequences; ++i) {
    call.require(ints_of(counts)[i] >= 0, counts.name, " is ", ints_of(counts)[i], " for sequence ", i,
                 ", but must not be negative");
  }
}

Pages checked_pages(const Call& call, Operand& table, const Operand& pool, int sequences) {
  require_ints(call, table, table.rank() == 2, "[sequences, pages of each]");
  call.require_shape(table, {sequences, table.size(1)});
  const int size = call.bounded(pool.size(1), "the page size", kMaxTokens);
  call.require(size % Pages::kSizeStep == 0 || table.size(1) <= 1, "the page size is ", size,
               ", but must be a multiple of ", Pages::kSizeStep);
  call.bounded(table.size(1) * size, "the number of keys that a sequence's pages hold", kMaxTokens);
  const int count = call.bounded(pool.size(0), "the number of pages");
  static const int kNoEntries = 0;  // an empty tensor has no address
  if (table.sizes.elements() == 0 || count == 0 || size == 0) return {&kNoEntries, 0, 0, size, count};
  return {ints_of(table), table.stride(0), int(table.size(1)), size, count};
}

void require_pages(const Call& call, const Pages& pages, const Operand& table, int sequence, Index first, Index end) {
  call.require(end <= pages.capacity(), "sequence ", sequence, " has ", end, " keys, but room for only ",
               pages.capacity());
  for (Index key = first; key < end; key += pages.size - key % pages.size) {
    const int page = pages.entry(sequence, key);
    call.require(page >= 0 && page < pages.count, table.name, " gives ", page, " for key ", key, " of sequence ",
                 sequence, ", but must be from 0 to ", pages.count - 1);
  }
}

}  // namespace fusedops::ops
