// SPDX-License-Identifier: GPL-2.0
/*
 * EPTI's assumptions about a Linux guest's address space.  If the reference PML4 or the
 * free L3 entries are absent, the guest stays protected by CR3 tracking and the trap
 * path.  This file also builds in user space.
 */
#include <linux/kernel.h>
#include <linux/unaligned.h>

#include "guest_linux.h"

#define MODULE_AREA_END		0xffffffffff000000ULL

/* Writable pages of a kernel image that are searched for its PML4: 256 MiB. */
#define IMAGE_PAGE_BUDGET	65536
#define NEARBY_PAGES		32

/* The text on each side of the entry point that is searched for uses of this_cpu_off. */
#define TEXT_SEARCH_RANGE	BIT_ULL(21)
#define MIN_GS_COPY_USES	64

/* "add %gs:offset, %reg" or "mov %gs:offset, %reg", absolute or relative to RIP */
#define GS_READ_LENGTH		9
#define PREFIX_GS		0x65
#define REX_W			0x48
#define REX_R			0x04
#define OPCODE_ADD		0x03
#define OPCODE_MOV		0x8b
#define MODRM_REG_MASK		0x38
#define MODRM_SIB		0x04
#define MODRM_RIP		0x05
#define SIB_ABSOLUTE		0x25

/**
 * epti_linux_get_image_offset() - Get the offset at which the kernel image is mapped
 * @space: the guest address space
 * @entry_point: the address of the guest kernel's entry point
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: The image's virtual address minus its physical address, or 0 if @entry_point
 *	   is not in the image.
 */
u64 epti_linux_get_image_offset(const struct epti_addr_space *space, u64 entry_point)
{
	struct epti_walk walk;

	if (entry_point < EPTI_LINUX_IMAGE_BASE || !epti_walk(space, entry_point, &walk))
		return 0;
	return entry_point - walk.gpa;
}

/**
 * epti_linux_is_module_page() - Check whether a page belongs to a kernel module
 * @image_offset: the result of epti_linux_get_image_offset()
 * @va: the guest-virtual address
 * @walk: the page walk
 *
 * Linux unmaps these pages when it frees them, and old kernels keep frequently written
 * data in them.
 *
 * Context: No lock is required.
 * Return: %true if @va is in a module.
 */
bool epti_linux_is_module_page(u64 image_offset, u64 va, const struct epti_walk *walk)
{
	return va >= EPTI_LINUX_IMAGE_BASE && va < MODULE_AREA_END && walk->depth == EPTI_LEVELS &&
	       image_offset && va - walk->gpa != image_offset;
}

static bool read_last_entry(const struct epti_addr_space *space, u64 gfn, u64 *entry)
{
	return space->read(space->guest, (gfn + 1) * EPTI_PAGE_SIZE - sizeof(*entry), entry,
			   sizeof(*entry));
}

static bool lower_half_is_empty(const struct epti_addr_space *space, u64 gfn)
{
	struct epti_table pml4 = { .space = space, .gfn = gfn };
	unsigned int index;

	for (index = 0; index < EPTI_HALF_ENTRIES; index++) {
		if (epti_read_table_entry(&pml4, index) & EPTI_PTE_PRESENT)
			return false;
	}
	return !pml4.unreadable;
}

static bool is_reference_pml4(const struct epti_addr_space *space, u64 gfn, u64 last_entry)
{
	u64 entry;

	/* The first test reads one word, and rejects nearly every page. */
	return read_last_entry(space, gfn, &entry) &&
	       epti_get_entry_gfn(entry) == epti_get_entry_gfn(last_entry) &&
	       epti_pml4_covers(space, gfn, epti_get_entry_gfn(space->cr3)) &&
	       lower_half_is_empty(space, gfn);
}

struct pml4_search {
	const struct epti_addr_space *space;
	u64 last_entry;		/* PML4[511], which references the image's L3 table */
	u64 remaining_pages;
	u64 min_distance, gfn;
};

static bool search_leaf(struct pml4_search *search, u64 entry, int depth)
{
	u64 nr_pages = BIT_ULL(epti_get_entry_shift(depth) - EPTI_PAGE_SHIFT);
	u64 l3_gfn = epti_get_entry_gfn(search->last_entry), gfn;

	if (nr_pages > search->remaining_pages)
		return false;
	search->remaining_pages -= nr_pages;

	for (gfn = epti_get_entry_gfn(entry) & ~(nr_pages - 1); nr_pages--; gfn++) {
		u64 distance = gfn > l3_gfn ? gfn - l3_gfn : l3_gfn - gfn;

		if (distance < search->min_distance &&
		    is_reference_pml4(search->space, gfn, search->last_entry)) {
			search->min_distance = distance;
			search->gfn = gfn;
		}
	}
	return true;
}

/* Search the writable kernel pages under entries @index to @end of @parent_entry's table. */
static bool search_table(struct pml4_search *search, u64 parent_entry, int depth,
			 unsigned int index, unsigned int end)
{
	struct epti_table table = { .space = search->space,
				    .gfn = epti_get_entry_gfn(parent_entry) };

	for (; index < end; index++) {
		/* A page is user-accessible only if every level sets U/S. */
		u64 entry = epti_read_table_entry(&table, index) & (parent_entry | ~EPTI_PTE_USER);

		if (!epti_is_writable(entry))
			continue;

		if (!epti_is_leaf(entry, depth)) {
			if (!search_table(search, entry, depth + 1, 0, EPTI_TABLE_ENTRIES))
				return false;
		} else if (!(entry & EPTI_PTE_USER) && !search_leaf(search, entry, depth)) {
			return false;
		}
	}
	return true;
}

/* Find the reference PML4 nearest to the image's L3 table, within @max_distance pages. */
static bool search_image(const struct epti_addr_space *space, u64 max_distance, u64 *gfn)
{
	struct pml4_search search = { .space = space, .remaining_pages = IMAGE_PAGE_BUDGET,
			       .min_distance = max_distance };
	unsigned int index = epti_get_entry_index(EPTI_LINUX_IMAGE_BASE, 1);

	if (!read_last_entry(space, epti_get_entry_gfn(space->cr3), &search.last_entry) ||
	    !epti_is_writable(search.last_entry) ||
	    !search_table(&search, search.last_entry, 1, index, index + 1))
		return false;

	*gfn = search.gfn;
	return search.min_distance != max_distance;
}

/**
 * epti_linux_find_ref_pml4() - Find the reference PML4, which is init_mm's
 * @space: a four-level address space
 * @gfn: receives the frame number
 *
 * Linux adds each kernel L3 table to that PML4 before any process references it.  A guest
 * that is never idle may never load that PML4, so this function searches the kernel
 * image's data for the page that has no lower half and covers @space.  Freed parts of the
 * image can hold a false match, such as an exited process's PML4 or a forged one.  The
 * reference PML4 is nearer than a false match to the image's L3 table, because the
 * kernel allocates both statically, next to each other.
 *
 * Nearby pages are searched first: in postcopy, each read may have to fetch its page.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if it was found.
 */
bool epti_linux_find_ref_pml4(const struct epti_addr_space *space, u64 *gfn)
{
	return search_image(space, NEARBY_PAGES, gfn) || search_image(space, ~0ULL, gfn);
}

/* Returns whether @code, which is at @address, reads a 64-bit per-CPU variable at *@offset. */
static bool decode_gs_read(const u8 *code, u64 address, s32 *offset)
{
	u8 modrm = code[3] & ~MODRM_REG_MASK;

	if (code[0] != PREFIX_GS || (code[1] & ~REX_R) != REX_W ||
	    (code[2] != OPCODE_ADD && code[2] != OPCODE_MOV))
		return false;

	*offset = modrm == MODRM_RIP ? address + GS_READ_LENGTH - 1 + get_unaligned_le32(code + 4) :
				       get_unaligned_le32(code + 5);
	return modrm == MODRM_RIP || (modrm == MODRM_SIB && code[4] == SIB_ABSOLUTE);
}

/**
 * epti_linux_is_gs_copy() - Check whether a per-CPU variable holds the kernel GS base
 * @space: the guest address space
 * @gs: the kernel GS base of one CPU
 * @offset: the variable's offset from @gs
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if the variable's value is @gs.
 */
bool epti_linux_is_gs_copy(const struct epti_addr_space *space, u64 gs, s32 offset)
{
	u64 value;

	return epti_read_virtual(space, gs + offset, &value, sizeof(value)) == sizeof(value) &&
	       value == gs;
}

/**
 * epti_linux_find_gs_copy() - Find the per-CPU variable that holds the kernel GS base
 * @space: the guest address space
 * @entry_point: the address of the guest kernel's entry point
 * @gs: the kernel GS base of one CPU
 * @offset: receives the variable's offset from the GS base
 *
 * That variable is this_cpu_off, which is constant after boot.  A process can write the
 * same value to other per-CPU memory, so the offset is taken from kernel text, where no
 * other such variable is read nearly as often.
 *
 * Context: Reads guest memory, which may sleep and requires kvm->srcu.
 * Return: %true if it was found.
 */
bool epti_linux_find_gs_copy(const struct epti_addr_space *space, u64 entry_point, u64 gs,
			     s32 *offset)
{
	u64 start = round_down(entry_point - TEXT_SEARCH_RANGE, EPTI_PAGE_SIZE), position;
	unsigned int use_count = 0, i;
	struct epti_walk walk;
	s32 candidate;
	u8 code[256];

	for (position = 0; position < 2 * TEXT_SEARCH_RANGE; position += sizeof(code)) {
		if (!epti_walk(space, start + position, &walk) || walk.user || !walk.executable ||
		    !space->read(space->guest, walk.gpa, code, sizeof(code)))
			continue;

		for (i = 0; i <= sizeof(code) - GS_READ_LENGTH; i++) {
			if (!decode_gs_read(code + i, start + position + i, &candidate) ||
			    !epti_linux_is_gs_copy(space, gs, candidate))
				continue;

			/* Boyer-Moore majority vote: any other offset decrements use_count. */
			if (!use_count)
				*offset = candidate;
			use_count += candidate == *offset ? 1 : -1;
			if (use_count == MIN_GS_COPY_USES)
				return true;
		}
	}
	return false;
}
