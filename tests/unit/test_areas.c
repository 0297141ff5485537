// SPDX-License-Identifier: GPL-2.0
/* Tests of the entry areas' layout, and of epti_linux_find_gs_copy(). */
#include "areas.h"
#include "unit.h"

#define FIRST_GS	0xffff888000200000ULL
#define GS_COPY		0x1234
#define OTHER_VARIABLE	0x100
#define NOT_FOUND	(-1)

static struct epti_area_layout layout;

static void write_per_cpu_variable(s32 offset, u64 value)
{
	guest_write(FIRST_GS + offset, &value, sizeof(value));
}

static void write_text(u64 va, struct code code)
{
	guest_write(va, code.bytes, code.length);
}

static noinline void make_kernel(void)
{
	write_text(TEXT, CODE(".rept 80; addq %gs:0x1234, %r9; .endr"));
	write_per_cpu_variable(GS_COPY, FIRST_GS);
}

static s32 find_gs_copy(void)
{
	s32 offset;

	return epti_linux_find_gs_copy(&guest.space, TEXT, FIRST_GS, &offset) ? offset : NOT_FOUND;
}

/* Returns the number of nodes whose two vCPUs have distinct, valid entry areas. */
static unsigned int build_node_layout(unsigned int node_count, u64 distance_bytes)
{
	unsigned int valid_count = 0;
	u64 previous_area = 0;

	for (unsigned int node = 0; node < node_count; node++) {
		epti_add_gs_base(&layout, FIRST_GS + node * distance_bytes);
		epti_add_gs_base(&layout, FIRST_GS + node * distance_bytes + 2 * MIB);
	}
	epti_finish_area_layout(&layout, &guest.space, TEXT, FIRST_GS);

	for (unsigned int node = 0; node < node_count; node++) {
		u64 area = epti_get_area_va(&layout, FIRST_GS + node * distance_bytes);

		if (!epti_linux_is_in_hole(area))
			continue;
		CHECK(area > previous_area);
		CHECK_EQ(area % PAGE, EPTI_AREA_OFFSET);
		previous_area = epti_get_area_va(&layout,
						 FIRST_GS + node * distance_bytes + 2 * MIB);
		CHECK_EQ(previous_area, area + 2 * MIB);
		valid_count++;
	}
	return valid_count;
}

TEST(nearby_nodes_share_one_group_without_a_search)
{
	CHECK_EQ(build_node_layout(2, 440 * GIB), 2);
	CHECK_EQ(layout.groups.count, 1);
	CHECK_EQ(guest.read_count, 0);
}

TEST(distant_nodes_get_one_group_each)
{
	make_kernel();
	CHECK_EQ(build_node_layout(8, 512 * GIB), 8);
	CHECK_EQ(layout.groups.count, 8);
	CHECK_EQ(layout.groups.gs_copy_offset, GS_COPY);
}

TEST(nodes_beyond_the_last_group_get_no_area)
{
	make_kernel();
	CHECK_EQ(build_node_layout(EPTI_MAX_GROUPS + 2, 256 * GIB), EPTI_MAX_GROUPS);
}

TEST(without_a_gs_copy_only_the_scanning_node_gets_areas)
{
	CHECK_EQ(build_node_layout(8, 512 * GIB), 1);
	CHECK_EQ(layout.groups.count, 1);
}

TEST(dispatcher_fits_for_the_maximum_number_of_groups)
{
	struct epti_groups groups = { .count = EPTI_MAX_GROUPS };
	u8 code[EPTI_EXIT_STUB_SIZE];

	CHECK(epti_build_dispatcher(code, TEXT, &groups, TEXT + PAGE));
}

TEST(gs_copy_is_found_by_rip_relative_loads)
{
	write_text(TEXT + MIB, CODE("0: .rept 80; .byte 0x65, 0x48, 0x8b, 0x05;"
				    ".long 0x1234 + 0x7ef00000 - (. + 4 - 0b); .endr"));
	write_per_cpu_variable(GS_COPY, FIRST_GS);
	CHECK_EQ(find_gs_copy(), GS_COPY);
}

TEST(gs_copy_is_not_a_variable_with_another_value)
{
	make_kernel();
	write_per_cpu_variable(GS_COPY, FIRST_GS + PAGE);
	CHECK_EQ(find_gs_copy(), NOT_FOUND);
}

TEST(gs_copy_is_not_a_rarely_read_variable_with_the_same_value)
{
	write_text(TEXT - PAGE, CODE(".rept 10; movq %gs:0x100, %rsp; .endr"));
	write_per_cpu_variable(OTHER_VARIABLE, FIRST_GS);
	CHECK_EQ(find_gs_copy(), NOT_FOUND);

	make_kernel();
	CHECK_EQ(find_gs_copy(), GS_COPY);
}

TEST(gs_copy_is_not_taken_from_data_pages)
{
	make_kernel();
	*guest_get_entry(TEXT, L1) |= NX;
	CHECK_EQ(find_gs_copy(), NOT_FOUND);
}
