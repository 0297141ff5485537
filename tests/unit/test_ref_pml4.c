// SPDX-License-Identifier: GPL-2.0
/* Tests of epti_pml4_covers() and epti_linux_find_ref_pml4(). */
#include "guest_linux.h"
#include "unit.h"

#define DIRECT_MAP	0xffff888000000000ULL
#define DATA		(TEXT + 32 * MIB)

/* The image's data is one 2 MiB page, which holds its L3 table. */
#define DATA_GFN	0x2000
#define L3_GFN		(DATA_GFN + 0x80)

#define OTHER_GFN	2
#define NOT_FOUND	(~0ULL)

static u64 *copy_pml4(u64 gfn)
{
	return memcpy(guest_get_frame(gfn), guest_get_frame(PML4_GFN), PAGE);
}

/* The current PML4 has a lower half, like the PML4 of a process. */
static void make_kernel(void)
{
	*guest_get_entry(TEXT, PML4) = make_pte(L3_GFN, TABLE);
	*guest_get_entry(TEXT, L2) = make_pte(0x1000, KERNEL_CODE | LARGE);
	*guest_get_entry(DATA, L2) = make_pte(DATA_GFN, KERNEL_DATA | LARGE);
	*guest_get_entry(DIRECT_MAP, L3) = KERNEL_DATA | LARGE;
	guest_map(0x400000, TABLE);
}

static u64 *write_reference_pml4(u64 gfn)
{
	return memset(copy_pml4(gfn), 0, PAGE / 2);
}

static bool is_current_pml4_covered(void)
{
	return epti_pml4_covers(&guest.space, OTHER_GFN, PML4_GFN);
}

TEST(pml4_covers_ignores_the_lower_half)
{
	make_kernel();
	guest_get_frame(PML4_GFN)[255] = make_pte(0x20, TABLE);
	write_reference_pml4(OTHER_GFN);

	CHECK(is_current_pml4_covered());
}

TEST(pml4_covers_allows_extra_tables_only_in_the_reference)
{
	make_kernel();
	write_reference_pml4(OTHER_GFN)[300] = make_pte(0x20, TABLE);

	CHECK(is_current_pml4_covered());
	CHECK(!epti_pml4_covers(&guest.space, PML4_GFN, OTHER_GFN));
}

TEST(pml4_covers_detects_a_different_table_at_any_index)
{
	guest_fill_table(PML4_GFN, EPTI_HALF_ENTRIES, make_pte(0x20, TABLE));

	for (int index = EPTI_HALF_ENTRIES; index < EPTI_TABLE_ENTRIES; index++) {
		copy_pml4(OTHER_GFN)[index] = make_pte(0x21, TABLE);
		CHECK(!is_current_pml4_covered());
	}
}

TEST(pml4_covers_requires_a_present_entry_in_the_reference)
{
	make_kernel();
	write_reference_pml4(OTHER_GFN)[511] &= ~PRESENT;

	CHECK(!is_current_pml4_covered());
}

TEST(pml4_covers_ignores_the_accessed_bit)
{
	make_kernel();
	write_reference_pml4(OTHER_GFN)[511] |= EPTI_PTE_ACCESSED;

	CHECK(is_current_pml4_covered());
}

TEST(pml4_covers_fails_if_either_table_is_unreadable)
{
	CHECK(!epti_pml4_covers(&guest.space, UNREADABLE_GFN, PML4_GFN));
	CHECK(!epti_pml4_covers(&guest.space, PML4_GFN, UNREADABLE_GFN));
}

static u64 find_reference_pml4(void)
{
	u64 gfn;

	return epti_linux_find_ref_pml4(&guest.space, &gfn) ? gfn : NOT_FOUND;
}

TEST(reference_is_found_anywhere_in_a_large_page_of_data)
{
	make_kernel();
	CHECK_EQ(find_reference_pml4(), NOT_FOUND);

	write_reference_pml4(DATA_GFN + 511);
	CHECK_EQ(find_reference_pml4(), DATA_GFN + 511);

	write_reference_pml4(DATA_GFN);
	CHECK_EQ(find_reference_pml4(), DATA_GFN);
}

TEST(reference_is_found_in_a_small_page_at_the_end_of_the_image)
{
	make_kernel();
	*guest_get_entry(EPTI_LINUX_IMAGE_BASE + GIB - PAGE, L1) = make_pte(0x3000, KERNEL_DATA);
	write_reference_pml4(0x3000);

	CHECK_EQ(find_reference_pml4(), 0x3000);
}

TEST(reference_is_not_searched_for_outside_the_image)
{
	make_kernel();
	*guest_get_entry(EPTI_LINUX_IMAGE_BASE - PAGE, L1) = make_pte(0x3000, KERNEL_DATA);
	*guest_get_entry(EPTI_LINUX_IMAGE_BASE + GIB, L1) = make_pte(0x3000, KERNEL_DATA);
	write_reference_pml4(0x3000);

	CHECK_EQ(find_reference_pml4(), NOT_FOUND);
}

TEST(reference_is_not_searched_for_in_read_only_pages)
{
	make_kernel();
	write_reference_pml4(L3_GFN - 4);
	*guest_get_entry(DATA, L2) &= ~WRITABLE;

	CHECK_EQ(find_reference_pml4(), NOT_FOUND);
}

TEST(reference_is_not_searched_for_in_user_pages)
{
	make_kernel();
	write_reference_pml4(L3_GFN - 4);
	*guest_get_entry(DATA, L2) |= USER;

	CHECK_EQ(find_reference_pml4(), NOT_FOUND);
}

TEST(reference_is_preferred_to_identical_false_matches_further_from_the_l3_table)
{
	make_kernel();
	write_reference_pml4(L3_GFN - 5);
	write_reference_pml4(L3_GFN - 4);
	write_reference_pml4(L3_GFN + 5);
	CHECK_EQ(find_reference_pml4(), L3_GFN - 4);

	write_reference_pml4(L3_GFN + 3);
	CHECK_EQ(find_reference_pml4(), L3_GFN + 3);
}

TEST(reference_is_preferred_to_a_nearer_false_match_with_a_lower_half)
{
	make_kernel();
	write_reference_pml4(L3_GFN - 4);
	write_reference_pml4(L3_GFN - 1)[0] = make_pte(0x20, TABLE);
	write_reference_pml4(L3_GFN + 1)[255] = make_pte(0x20, TABLE);

	CHECK_EQ(find_reference_pml4(), L3_GFN - 4);
}

TEST(reference_is_preferred_to_a_nearer_false_match_from_early_boot)
{
	make_kernel();
	write_reference_pml4(L3_GFN - 4);
	guest_get_frame(L3_GFN - 1)[511] = make_pte(L3_GFN, TABLE);

	CHECK_EQ(find_reference_pml4(), L3_GFN - 4);
}

TEST(reference_near_the_l3_table_is_found_without_reading_the_rest_of_the_data)
{
	u64 nearby_read_count;

	make_kernel();
	write_reference_pml4(L3_GFN - 4);
	CHECK_EQ(find_reference_pml4(), L3_GFN - 4);
	nearby_read_count = guest.read_count;

	for (u64 offset = 2 * MIB; offset < 16 * MIB; offset += 2 * MIB)
		*guest_get_entry(TEXT + offset, L2) = make_pte(0x8000, KERNEL_DATA | LARGE);
	guest.read_count = 0;
	CHECK_EQ(find_reference_pml4(), L3_GFN - 4);
	CHECK_EQ(guest.read_count, nearby_read_count);
}

TEST(reference_is_found_past_unreadable_tables_and_frames)
{
	make_kernel();
	*guest_get_entry(TEXT + 2 * MIB, L2) = make_pte(UNREADABLE_GFN, TABLE);
	*guest_get_entry(TEXT + 4 * MIB, L2) = make_pte(UNREADABLE_GFN, KERNEL_DATA | LARGE);
	write_reference_pml4(L3_GFN - 4);

	CHECK_EQ(find_reference_pml4(), L3_GFN - 4);
}

TEST(reference_is_not_found_without_an_image)
{
	CHECK_EQ(find_reference_pml4(), NOT_FOUND);
	CHECK_EQ(guest.read_count, 2);
}

TEST(reference_search_rejects_more_than_256_mib_of_data)
{
	make_kernel();
	write_reference_pml4(L3_GFN - 4);
	for (u64 offset = 2 * MIB; offset < 256 * MIB; offset += 2 * MIB)
		*guest_get_entry(DATA + offset, L2) = make_pte(0x8000, KERNEL_DATA | LARGE);
	CHECK_EQ(find_reference_pml4(), L3_GFN - 4);

	guest_map_pages(DATA + 256 * MIB, 1, KERNEL_DATA);
	CHECK_EQ(find_reference_pml4(), NOT_FOUND);
}

TEST(reference_search_terminates_on_cyclic_tables)
{
	guest_fill_table(PML4_GFN, 0, make_pte(PML4_GFN, PRESENT));

	CHECK_EQ(find_reference_pml4(), NOT_FOUND);
	CHECK(guest.read_count <= 2 * 4 * GIB / PAGE);
}
