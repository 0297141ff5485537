/* SPDX-License-Identifier: GPL-2.0 */
/* The scan for a kernel's returns to user mode, which decodes from its entry points. */
#ifndef __KVM_EPTI_SCAN_H
#define __KVM_EPTI_SCAN_H

#include "walk.h"

#define EPTI_MAX_SITES		16
#define EPTI_MAX_CR3_LOADS	256
#define EPTI_BLOCK_BITS		12
#define EPTI_MAX_BLOCKS		(1 << EPTI_BLOCK_BITS)
#define EPTI_MAX_TAIL_PAGES	4
#define EPTI_NR_REGS		16
#define EPTI_SWAPGS_LENGTH	3
#define EPTI_MAX_INSN_LENGTH	15

enum epti_return {
	EPTI_SYSRETQ,
	EPTI_SYSRETL,
	EPTI_IRETQ,
	EPTI_SYSEXIT,	/* after STI, to 32-bit code */
};

/*
 * A site is a SWAPGS that is followed by a return, with a summary of the instructions
 * in between: its tail.  Only returns to user mode execute SWAPGS, so the patch adds no
 * overhead to returns to kernel mode.  A VERW directly before the SWAPGS is part of the site.
 */
struct epti_site {
	u64 address;
	enum epti_return kind;

	/* A mask of the registers loaded from the stack, and their offsets from the site's RSP. */
	u16 loaded;
	s32 load_offset[EPTI_NR_REGS];
	s32 frame_offset;

	bool verw;
	u16 verw_selector;

	/*
	 * The code after the SWAPGS that the patch overwrites, unless it is a jump, and the
	 * address at which the tail continues.  The address is 0 if the code cannot be moved.
	 */
	u64 resume_address;
	u8 next_length, next_code[EPTI_MAX_INSN_LENGTH];

	/* The pages that the tail was decoded from; the site's own is first. */
	unsigned int nr_pages;
	u64 pages[EPTI_MAX_TAIL_PAGES];
};

struct epti_scan {
	unsigned int nr_sites;
	struct epti_site sites[EPTI_MAX_SITES];

	/* A bit for each enum epti_return that the code contains, at a site or not. */
	unsigned int returns;

	/* The entry code can load CR3, as KPTI's does. */
	bool switches_cr3;
	unsigned int nr_cr3_loads;
	u64 cr3_loads[EPTI_MAX_CR3_LOADS];

	/* A limit was reached, so there may be more sites or CR3 loads. */
	bool incomplete;

	unsigned int nr_blocks;
	u64 blocks[EPTI_MAX_BLOCKS];
	/* A hash table of 1-based indexes into @blocks.  It is at most half full. */
	u16 block_indexes[2 * EPTI_MAX_BLOCKS];
};

/* The returns that every 64-bit process uses. */
#define EPTI_REQUIRED_RETURNS	(BIT(EPTI_SYSRETQ) | BIT(EPTI_IRETQ))

/* Start from a zeroed scan, add each entry point, then run it. */
void epti_scan_add(struct epti_scan *scan, u64 address);
void epti_scan_run(struct epti_scan *scan, const struct epti_addr_space *space);
bool epti_sites_cover_returns(const struct epti_scan *scan);
bool epti_is_cr3_load_at(const struct epti_addr_space *space, u64 address);
bool epti_site_valid(const struct epti_addr_space *space, const struct epti_site *site);

#endif
