/* SPDX-License-Identifier: GPL-2.0 */
/* The memory of one guest, and helpers that write page tables and code into it. */
#ifndef UNIT_GUEST_H
#define UNIT_GUEST_H

#include "check.h"
#include "guest_linux.h"
#include "walk.h"

#define PAGE		EPTI_PAGE_SIZE
#define MIB		BIT_ULL(20)
#define GIB		BIT_ULL(30)

#define PRESENT		EPTI_PTE_PRESENT
#define WRITABLE	EPTI_PTE_WRITABLE
#define USER		EPTI_PTE_USER
#define LARGE		EPTI_PTE_LARGE
#define NX		EPTI_PTE_NX

#define KERNEL_CODE	PRESENT
#define KERNEL_DATA	(PRESENT | WRITABLE | NX)
#define TABLE		(PRESENT | WRITABLE | USER)

/* Frames below GUEST_FRAMES read as zeros until written.  Reads of higher frames fail. */
#define GUEST_FRAMES	0x20000
#define UNREADABLE_GFN	GUEST_FRAMES

#define PML4_GFN	1
#define TEXT		(EPTI_LINUX_IMAGE_BASE + 16 * MIB)

enum depth { PML4, L3, L2, L1 };

struct guest {
	struct epti_addr_space space;
	u64 read_count;
	/* Simulates another vCPU, which changes memory between two reads. */
	void (*after_read)(void);
};

extern struct guest guest;

void guest_reset(void);
u64 *guest_get_frame(u64 gfn);
u64 guest_alloc_frame(void);

/* Returns the entry for @va at @depth.  Missing parent tables are created with all permissions. */
u64 *guest_get_entry(u64 va, enum depth depth);

/* Maps a new page filled with INT3 at @va, and returns a pointer to it. */
u8 *guest_map(u64 va, u64 flags);

/* Maps @count pages from @va to the same frame. */
void guest_map_pages(u64 va, unsigned int count, u64 flags);

/* Sets the entries of table @gfn to @entry, starting at @first_index. */
void guest_fill_table(u64 gfn, unsigned int first_index, u64 entry);

/* Writes @length bytes at @va.  Unmapped pages are first mapped as kernel code. */
void guest_write(u64 va, const void *bytes, size_t length);

static inline u64 make_pte(u64 gfn, u64 flags)
{
	return gfn << EPTI_PAGE_SHIFT | flags;
}

#endif
