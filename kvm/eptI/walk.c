// SPDX-License-Identifier: GPL-2.0
/* Software page walks in every paging mode. */
#include <linux/kernel.h>
#include <linux/string.h>

#include "walk.h"

#define PAE_CR3_ADDRESS		GENMASK_ULL(31, 5)
#define PAE_DEPTH		1
#define LEGACY_DEPTH		2
#define LEGACY_INDEX_BITS	10

static bool read_entries(const struct epti_addr_space *space, u64 gfn, unsigned int index,
			 u64 *entries, unsigned int count)
{
	unsigned int entry_size = epti_get_entry_size(space);
	u32 entry32;

	if (!space->read(space->guest, (gfn << EPTI_PAGE_SHIFT) + index * entry_size, entries,
			 count * entry_size))
		return false;

	/* Iterate in reverse, so that widening in place overwrites no unread 32-bit entry. */
	while (entry_size == sizeof(entry32) && count--) {
		memcpy(&entry32, (u8 *)entries + count * entry_size, entry_size);
		entries[count] = entry32;
	}
	return true;
}

/**
 * epti_read_table_entry() - Read an entry of a guest page table
 * @table: the table's reader
 * @index: the entry's index
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: The entry, or 0 with @table->unreadable set.
 */
u64 epti_read_table_entry(struct epti_table *table, unsigned int index)
{
	unsigned int first_index = index - index % EPTI_TABLE_BATCH;

	if (table->batch_end != first_index + EPTI_TABLE_BATCH) {
		table->batch_end = first_index + EPTI_TABLE_BATCH;
		if (!read_entries(table->space, table->gfn, first_index, table->batch,
				  EPTI_TABLE_BATCH)) {
			memset(table->batch, 0, sizeof(table->batch));
			table->unreadable = true;
		}
	}
	return table->batch[index - first_index];
}

static unsigned int get_shift(const struct epti_addr_space *space, int depth)
{
	if (space->paging == EPTI_PAGING_32BIT && depth == LEGACY_DEPTH)
		return EPTI_PAGE_SHIFT + LEGACY_INDEX_BITS;
	return epti_get_entry_shift(depth);
}

/**
 * epti_walk() - Translate an address, without setting accessed bits
 * @space: the guest address space
 * @va: the guest-virtual address
 * @walk: receives the page walk
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if @va translates.
 */
bool epti_walk(const struct epti_addr_space *space, u64 va, struct epti_walk *walk)
{
	static const int first_depths[] = {
		[EPTI_PAGING_4LEVEL] = 0, [EPTI_PAGING_5LEVEL] = -1,
		[EPTI_PAGING_PAE] = PAE_DEPTH, [EPTI_PAGING_32BIT] = LEGACY_DEPTH,
	};
	bool uses_pae = space->paging == EPTI_PAGING_PAE;
	u64 table_gpa = space->cr3 & (uses_pae ? PAE_CR3_ADDRESS : EPTI_PTE_ADDRESS);
	unsigned int entry_size = epti_get_entry_size(space);
	u64 and_bits = ~0ULL, or_bits = 0, offset_mask;
	int depth;

	memset(walk, 0, sizeof(*walk));
	if (!epti_in_long_mode(space))
		va = (u32)va;

	for (depth = first_depths[space->paging]; ; depth++) {
		u64 index = (va >> get_shift(space, depth)) & (epti_get_table_length(space) - 1);
		u64 gpa = table_gpa + index * entry_size, entry = 0;

		if (!space->read(space->guest, gpa, &entry, entry_size))
			return false;

		/* A PDPTE of PAE paging has no permission bits. */
		if (uses_pae && depth == PAE_DEPTH)
			entry |= EPTI_PTE_WRITABLE | EPTI_PTE_USER;
		if (depth >= 0) {
			walk->entry[depth] = entry;
			walk->entry_gpa[depth] = gpa;
			walk->depth = depth + 1;
		}
		if (!(entry & EPTI_PTE_PRESENT))
			return false;

		and_bits &= entry;
		or_bits |= entry;
		table_gpa = entry & EPTI_PTE_ADDRESS;
		if (depth >= 0 && epti_is_leaf(entry, depth))
			break;
	}

	offset_mask = BIT_ULL(get_shift(space, depth)) - 1;
	walk->gpa = (table_gpa & ~offset_mask) | (va & offset_mask);
	walk->user = and_bits & EPTI_PTE_USER;
	walk->writable = and_bits & EPTI_PTE_WRITABLE;
	walk->executable = !(or_bits & EPTI_PTE_NX);
	return true;
}

/**
 * epti_read_virtual() - Read guest-virtual memory
 * @space: the guest address space
 * @va: the guest-virtual address
 * @buffer: receives the data
 * @length: the length in bytes
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: The number of bytes read.
 */
size_t epti_read_virtual(const struct epti_addr_space *space, u64 va, void *buffer, size_t length)
{
	struct epti_walk walk;
	size_t bytes_read, chunk_size;

	for (bytes_read = 0; bytes_read < length; bytes_read += chunk_size) {
		chunk_size = min_t(u64, length - bytes_read,
				   EPTI_PAGE_SIZE - (va + bytes_read) % EPTI_PAGE_SIZE);
		if (!epti_walk(space, va + bytes_read, &walk) ||
		    !space->read(space->guest, walk.gpa, (u8 *)buffer + bytes_read, chunk_size))
			break;
	}
	return bytes_read;
}

/**
 * epti_pml4_covers() - Compare the upper halves of two PML4s
 * @space: a four-level address space
 * @reference_gfn: the frame of the reference PML4
 * @pml4_gfn: the frame of the PML4 to check
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if both are readable, and @reference_gfn references every L3 table of
 *	   @pml4_gfn.
 */
bool epti_pml4_covers(const struct epti_addr_space *space, u64 reference_gfn, u64 pml4_gfn)
{
	struct epti_table reference = { .space = space, .gfn = reference_gfn };
	struct epti_table pml4 = { .space = space, .gfn = pml4_gfn };
	unsigned int index;

	for (index = EPTI_HALF_ENTRIES; index < EPTI_TABLE_ENTRIES; index++) {
		u64 entry = epti_read_table_entry(&pml4, index);
		u64 difference = entry ^ epti_read_table_entry(&reference, index);

		if ((entry & EPTI_PTE_PRESENT) &&
		    (difference & (EPTI_PTE_PRESENT | EPTI_PTE_ADDRESS)))
			return false;
	}
	return !reference.unreadable && !pml4.unreadable;
}
