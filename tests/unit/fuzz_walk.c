// SPDX-License-Identifier: GPL-2.0
/*
 * Build page tables with arbitrary links, and compare each walker with a reference model.
 * Then repeat the walks with concurrent table updates.
 */
#include "fuzz.h"
#include "guest.h"
#include "guest_linux.h"
#include "kpti.h"

#define TABLE_COUNT		8
#define ENTRY_COUNT		512
#define EDIT_SIZE	6

/* The maximum read counts that follow from the limits in guest_linux.c and kpti.c. */
#define MAX_PROBE_READS		2048
#define MAX_DECODE_READS	(9 * 128 * 12 + 64)
#define MAX_SEARCH_READS	(2 * (GIB / PAGE * 4 + 65536 * 25))

static struct input input;

/*
 * Set consecutive entries.  Half of the edits target the last two entries, which map the
 * kernel image.
 */
static void edit_tables(void)
{
	static const u64 distant_gfns[] = { UNREADABLE_GFN, 0x200, 0x40000, BIT_ULL(40) - 1 };
	u64 table = read_input(&input, 1), target = read_input(&input, 1);
	u64 flags = read_input(&input, 1);
	u64 offset_from_end = read_input(&input, 2), count = read_input(&input, 1);
	u64 index = ENTRY_COUNT - 1 - offset_from_end % (table & 0x80 ? ENTRY_COUNT : 2);
	u64 gfn = (target & 0x98) == 0x98 ? distant_gfns[target % 4] : target % TABLE_COUNT;
	u64 *entries = guest_get_frame(table % TABLE_COUNT);

	flags |= target & 0x40 ? NX : 0;
	flags |= target & 0x20 ? EPTI_PTE_PKEY : 0;
	for (count = count < 0xf0 ? 1 : 2 << count % 9; count-- && index < ENTRY_COUNT; index--)
		entries[index] = make_pte(gfn, flags);
}

static void edit_tables_concurrently(void)
{
	if (input.size)
		edit_tables();
}

static u64 get_entry(u64 gfn, unsigned int index)
{
	return gfn < TABLE_COUNT ? guest_get_frame(gfn)[index] : 0;
}

static bool walk_reference_model(u64 va, struct epti_walk *walk)
{
	u64 gfn = PML4_GFN, size = 512 * GIB;

	*walk = (struct epti_walk){ .user = true, .writable = true, .executable = true };
	for (; gfn < GUEST_FRAMES; size /= ENTRY_COUNT) {
		u64 entry = get_entry(gfn, va / size % ENTRY_COUNT);

		walk->entry_gpa[walk->depth] = gfn * PAGE + va / size % ENTRY_COUNT * 8;
		walk->entry[walk->depth++] = entry;
		if (!(entry & PRESENT))
			break;

		walk->user &= !!(entry & USER);
		walk->writable &= !!(entry & WRITABLE);
		walk->executable &= !(entry & NX);
		gfn = epti_get_entry_gfn(entry);
		if (size == PAGE || (size <= GIB && (entry & LARGE))) {
			walk->gpa = gfn * PAGE / size * size + va % size;
			return true;
		}
	}
	return false;
}

static void check_walk(u64 va)
{
	struct epti_walk walk, expected_walk;
	bool mapped = walk_reference_model(va, &expected_walk);

	CHECK_EQ(epti_walk(&guest.space, va, &walk), mapped);
	CHECK_EQ(walk.depth, expected_walk.depth);
	CHECK(!memcmp(walk.entry, expected_walk.entry, sizeof(walk.entry)));
	CHECK(!memcmp(walk.entry_gpa, expected_walk.entry_gpa, sizeof(walk.entry_gpa)));
	if (!mapped)
		return;

	CHECK_EQ(walk.gpa, expected_walk.gpa);
	CHECK_EQ(walk.user, expected_walk.user);
	CHECK_EQ(walk.writable, expected_walk.writable);
	CHECK_EQ(walk.executable, expected_walk.executable);
}

static void check_read(u64 va, size_t length)
{
	u8 *buffer = malloc(length);
	size_t bytes_read = epti_read_virtual(&guest.space, va, buffer, length), i;
	struct epti_walk walk;

	for (i = 0;
	     i < length && walk_reference_model(va + i, &walk) && walk.gpa < UNREADABLE_GFN * PAGE;
	     i++) {
		u64 word = get_entry(walk.gpa / PAGE, walk.gpa % PAGE / 8);

		CHECK(i < bytes_read && buffer[i] == (u8)(word >> walk.gpa % 8 * 8));
	}
	CHECK_EQ(bytes_read, i);
	free(buffer);
}

static bool model_covers(u64 reference_gfn, u64 gfn)
{
	unsigned int index;

	for (index = ENTRY_COUNT / 2; index < ENTRY_COUNT; index++) {
		u64 entry = get_entry(gfn, index);
		u64 reference_entry = get_entry(reference_gfn, index);

		if ((entry & PRESENT) &&
		    (!(reference_entry & PRESENT) ||
		     epti_get_entry_gfn(entry) != epti_get_entry_gfn(reference_entry)))
			return false;
	}
	return true;
}

static bool is_in_image_data(u64 gfn)
{
	u64 va, size;

	for (va = EPTI_LINUX_IMAGE_BASE; va < EPTI_LINUX_IMAGE_BASE + GIB; va += size) {
		struct epti_walk walk;
		bool mapped = walk_reference_model(va, &walk);

		size = 512 * GIB >> 9 * (walk.depth - 1);
		if (mapped && walk.writable && !walk.user && gfn * PAGE - walk.gpa < size)
			return true;
	}
	return false;
}

static void check_reference_pml4(u64 gfn)
{
	unsigned int index;

	CHECK(is_in_image_data(gfn));
	CHECK(model_covers(gfn, PML4_GFN));
	for (index = 0; index < ENTRY_COUNT / 2; index++)
		CHECK(!(get_entry(gfn, index) & PRESENT));
}

static void probe_kpti(u64 entry_point, enum epti_paging paging)
{
	struct epti_addr_space space = guest.space;

	space.paging = paging;
	guest.read_count = 0;
	epti_maps_kernel_data(&space, entry_point);
	CHECK(guest.read_count <= MAX_PROBE_READS);

	guest.read_count = 0;
	epti_probe_kpti(&space, entry_point);
	CHECK(guest.read_count <= MAX_PROBE_READS + MAX_DECODE_READS);
}

static bool find_reference_pml4(u64 *gfn)
{
	bool found;

	guest.read_count = 0;
	found = epti_linux_find_ref_pml4(&guest.space, gfn);
	CHECK(guest.read_count <= MAX_SEARCH_READS);
	return found;
}

/*
 * Map a kernel image that contains only its reference PML4, so that most edits affect the
 * search.
 */
static void make_small_kernel(void)
{
	enum { L3_GFN = 2, L2_GFN, L1_GFN, REFERENCE_GFN };

	guest_get_frame(PML4_GFN)[511] = make_pte(L3_GFN, TABLE);
	guest_get_frame(REFERENCE_GFN)[511] = make_pte(L3_GFN, TABLE);
	guest_get_frame(L3_GFN)[510] = make_pte(L2_GFN, TABLE);
	guest_get_frame(L2_GFN)[511] = make_pte(L1_GFN, TABLE);
	guest_get_frame(L1_GFN)[511] = make_pte(REFERENCE_GFN, KERNEL_DATA);
}

/*
 * Returns the address that uses index 511 at each level, or 510 if the level's bit in @path
 * is set.
 */
static u64 get_last_page_va(unsigned int path)
{
	u64 va = -PAGE;
	int level;

	for (level = 0; level < EPTI_LEVELS; level++)
		va -= (path >> level & 1) * PAGE << 9 * level;
	return va;
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size)
{
	u64 va, length, paging, table_pair, concurrent_edit_count, gfn;
	unsigned int path;

	input = (struct input){ data, size };
	va = EPTI_UPPER_HALF | read_input(&input, 6);
	length = read_input(&input, 1) % 16;
	paging = read_input(&input, 1) % (EPTI_PAGING_32BIT + 1);
	table_pair = read_input(&input, 1);
	concurrent_edit_count = read_input(&input, 1) % 8;

	guest_reset();
	make_small_kernel();
	while (input.size > concurrent_edit_count * EDIT_SIZE)
		edit_tables();

	check_walk(va);
	for (path = 0; path < BIT(EPTI_LEVELS); path++) {
		check_walk(get_last_page_va(path) + va % PAGE);
		check_read(get_last_page_va(path) + PAGE - 8, length);
	}
	probe_kpti(va, paging);
	probe_kpti(get_last_page_va(table_pair), paging);
	CHECK_EQ(epti_pml4_covers(&guest.space, table_pair % TABLE_COUNT,
				  table_pair / TABLE_COUNT % TABLE_COUNT),
		 model_covers(table_pair % TABLE_COUNT, table_pair / TABLE_COUNT % TABLE_COUNT));
	if (find_reference_pml4(&gfn))
		check_reference_pml4(gfn);

	/* With concurrent edits any result is valid, but the read limits still apply. */
	guest.after_read = edit_tables_concurrently;
	if (input.size && table_pair & 0x80)
		probe_kpti(va, paging);
	else if (input.size)
		find_reference_pml4(&gfn);
	return 0;
}
