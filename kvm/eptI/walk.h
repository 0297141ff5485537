/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Readers of a guest's page tables, which may be malformed, cyclic or changing.
 * Like scan.h and stubs.h, this also builds in user space.
 */
#ifndef __KVM_EPTI_WALK_H
#define __KVM_EPTI_WALK_H

#include <linux/bits.h>
#include <linux/types.h>

#define EPTI_PAGE_SHIFT		12
#define EPTI_PAGE_SIZE		BIT_ULL(EPTI_PAGE_SHIFT)
#define EPTI_LEVELS		4
#define EPTI_TABLE_ENTRIES	512
#define EPTI_HALF_ENTRIES	(EPTI_TABLE_ENTRIES / 2)
#define EPTI_UPPER_HALF		0xffff800000000000ULL

#define EPTI_PTE_PRESENT	BIT_ULL(0)
#define EPTI_PTE_WRITABLE	BIT_ULL(1)
#define EPTI_PTE_USER		BIT_ULL(2)
#define EPTI_PTE_CACHING	GENMASK_ULL(4, 3)
#define EPTI_PTE_ACCESSED	BIT_ULL(5)
#define EPTI_PTE_DIRTY		BIT_ULL(6)
#define EPTI_PTE_LARGE		BIT_ULL(7)
#define EPTI_PTE_GLOBAL		BIT_ULL(8)
#define EPTI_PTE_ADDRESS	GENMASK_ULL(51, EPTI_PAGE_SHIFT)
#define EPTI_PTE_PKEY		GENMASK_ULL(62, 59)
#define EPTI_PTE_NX		BIT_ULL(63)

enum epti_paging {
	EPTI_PAGING_4LEVEL,
	EPTI_PAGING_5LEVEL,
	EPTI_PAGING_PAE,
	EPTI_PAGING_32BIT,
};

/* One address space of a guest. */
struct epti_addr_space {
	bool (*read)(void *guest, u64 gpa, void *buffer, size_t length);
	void *guest;
	u64 cr3;
	enum epti_paging paging;
};

struct epti_walk {
	/*
	 * The entries that were read, and their guest-physical addresses.  The PML4 entry
	 * is at depth 0, and a depth that the paging mode lacks stays zero.
	 */
	int depth;
	u64 entry[EPTI_LEVELS];
	u64 entry_gpa[EPTI_LEVELS];

	/* Valid if the address translates. */
	u64 gpa;
	bool user, writable, executable;
};

/* Small enough for three nested readers on the kernel stack. */
#define EPTI_TABLE_BATCH	32

/* Reads a table in batches.  Set @space and @gfn, and leave the other fields zero. */
struct epti_table {
	const struct epti_addr_space *space;
	u64 gfn;
	bool unreadable;
	unsigned int batch_end;
	u64 batch[EPTI_TABLE_BATCH];
};

static inline bool epti_in_upper_half(u64 va)
{
	return va >= EPTI_UPPER_HALF;
}

/* The address bits below an entry at @depth, where the PML4 is at depth 0. */
static inline unsigned int epti_get_entry_shift(int depth)
{
	return EPTI_PAGE_SHIFT + 9 * (EPTI_LEVELS - 1 - depth);
}

static inline unsigned int epti_get_entry_index(u64 va, int depth)
{
	return (va >> epti_get_entry_shift(depth)) % EPTI_TABLE_ENTRIES;
}

static inline u64 epti_get_entry_gfn(u64 entry)
{
	return (entry & EPTI_PTE_ADDRESS) >> EPTI_PAGE_SHIFT;
}

static inline bool epti_in_long_mode(const struct epti_addr_space *space)
{
	return space->paging == EPTI_PAGING_4LEVEL || space->paging == EPTI_PAGING_5LEVEL;
}

static inline unsigned int epti_get_entry_size(const struct epti_addr_space *space)
{
	return space->paging == EPTI_PAGING_32BIT ? sizeof(u32) : sizeof(u64);
}

static inline unsigned int epti_get_table_length(const struct epti_addr_space *space)
{
	return EPTI_PAGE_SIZE / epti_get_entry_size(space);
}

static inline bool epti_is_leaf(u64 entry, int depth)
{
	return depth == EPTI_LEVELS - 1 || (depth && (entry & EPTI_PTE_LARGE));
}

static inline bool epti_is_writable(u64 entry)
{
	return (entry & EPTI_PTE_PRESENT) && (entry & EPTI_PTE_WRITABLE);
}

u64 epti_read_table_entry(struct epti_table *table, unsigned int index);
bool epti_walk(const struct epti_addr_space *space, u64 va, struct epti_walk *walk);
size_t epti_read_virtual(const struct epti_addr_space *space, u64 va, void *buffer, size_t length);
bool epti_pml4_covers(const struct epti_addr_space *space, u64 reference_gfn, u64 pml4_gfn);

#endif
