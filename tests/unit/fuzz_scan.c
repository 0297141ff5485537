// SPDX-License-Identifier: GPL-2.0
/*
 * Scan the input as kernel entry code.  Its first four bytes select the offset in the page,
 * the permissions of the next page, and a second entry point.
 */
#include "access.h"
#include "fuzz.h"
#include "run_stubs.h"
#include "verw.h"

/* Pages that alternately map the same two frames, so that a tail can span many pages. */
#define ALIAS_COUNT		8

static void check_site(const struct epti_scan *scan, const struct epti_site *site)
{
	u8 code[EPTI_SWAPGS_LENGTH];
	const struct epti_site *previous_site;

	for (previous_site = scan->sites; previous_site < site; previous_site++)
		CHECK(previous_site->address != site->address);

	CHECK_EQ(epti_read_virtual(&guest.space, site->address, code, sizeof(code)), sizeof(code));
	CHECK(!memcmp(code, "\x0f\x01\xf8", sizeof(code)) || site->verw);
	CHECK(!(*guest_get_entry(site->address, L1) & (USER | NX)));
	CHECK(site->nr_pages <= EPTI_MAX_TAIL_PAGES);
	CHECK_EQ(site->pages[0], site->address & -PAGE);

	check_stub_matches_tail(site);
}

static bool is_prefix(u8 byte, bool long_mode)
{
	static const u8 legacy_prefixes[] = {
		0x26, 0x2e, 0x36, 0x3e, 0x64, 0x65, 0x66, 0x67, 0xf0, 0xf2, 0xf3,
	};

	return memchr(legacy_prefixes, byte, sizeof(legacy_prefixes)) ||
	       (long_mode && (byte & 0xf0) == 0x40);
}

static void check_port_io(const u8 *code, size_t length, bool long_mode)
{
	static const u8 port_io_opcodes[] = {
		0x6c, 0x6d, 0x6e, 0x6f, 0xe4, 0xe5, 0xe6, 0xe7, 0xec, 0xed, 0xee, 0xef,
	};
	struct epti_instruction instruction = { .is_64bit = long_mode };
	enum epti_access access;
	size_t i = 0;

	instruction.length = min(length, sizeof(instruction.code));
	if (length)
		memcpy(instruction.code, code, instruction.length);
	access = epti_classify_access(&instruction, 0);
	if (access != EPTI_ACCESS_PORT_IO && access != EPTI_ACCESS_STRING_IO)
		return;

	while (i < length && is_prefix(code[i], long_mode))
		i++;
	CHECK(i < length && memchr(port_io_opcodes, code[i], sizeof(port_io_opcodes)));
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size)
{
	static const u64 permissions[] = { KERNEL_CODE, KERNEL_DATA, PRESENT | USER, 0 };
	static struct epti_verw_search search;
	static struct epti_scan scan;
	struct input input = { data, size };
	u64 entry_point = TEXT + read_input(&input, 2) % PAGE;
	u64 flags = permissions[read_input(&input, 1) % ARRAY_SIZE(permissions)];
	u64 second_entry_point = entry_point + read_input(&input, 1);
	unsigned int i;

	guest_reset();
	guest_map(TEXT, KERNEL_CODE);
	guest_map(TEXT + PAGE, flags);
	guest_write(entry_point, input.data, input.size);
	for (i = 2; i < ALIAS_COUNT; i++)
		*guest_get_entry(TEXT + i * PAGE, L1) = *guest_get_entry(TEXT + i % 2 * PAGE, L1);

	memset(&scan, 0, sizeof(scan));
	epti_scan_add(&scan, entry_point);
	epti_scan_add(&scan, second_entry_point);
	epti_scan_run(&scan, &guest.space);

	CHECK(scan.nr_blocks <= EPTI_MAX_BLOCKS && scan.nr_sites <= EPTI_MAX_SITES);
	for (i = 0; i < scan.nr_sites; i++)
		check_site(&scan, &scan.sites[i]);

	epti_find_verw(&search, &guest.space, entry_point);
	CHECK(search.functions.count <= EPTI_MAX_ADDRESSES);

	check_port_io(input.data, input.size, false);
	check_port_io(input.data, input.size, true);
	return 0;
}
