// SPDX-License-Identifier: GPL-2.0
/* Tests of epti_find_verw(). */
#include "unit.h"
#include "verw.h"

static bool write_and_search_code(struct code code)
{
	static struct epti_verw_search search;

	guest_reset();
	guest_write(TEXT, code.bytes, code.length);
	return epti_find_verw(&search, &guest.space, TEXT);
}

#define FINDS_VERW(text)	write_and_search_code(CODE(text))
#define VERW			"verw 0(%rip); "
#define CALL_NEXT_FUNCTION	"call 1f; ret; 1: "

TEST(verw_is_found_up_to_four_calls_deep)
{
	CHECK(FINDS_VERW(".rept 4;" CALL_NEXT_FUNCTION "; .endr;" VERW));
	CHECK(!FINDS_VERW(".rept 5;" CALL_NEXT_FUNCTION "; .endr;" VERW));
}

TEST(verw_behind_a_static_key_is_found_only_if_the_key_is_enabled)
{
	CHECK(FINDS_VERW(CALL_NEXT_FUNCTION "jz 2f; 2: jmp 3f; ret; 3:" VERW));
	CHECK(!FINDS_VERW(CALL_NEXT_FUNCTION "jz 2f; 2: .nops 5; ret;" VERW));
}

TEST(verw_that_a_variable_selects_is_ignored)
{
	CHECK(!FINDS_VERW("jg 1f; ret; 1:" VERW "ret"));
	CHECK(!FINDS_VERW("jle 1f;" VERW "1: ret"));
}

TEST(verw_with_a_register_operand_is_ignored)
{
	CHECK(!FINDS_VERW("verw %ax; ret"));
}

TEST(verw_search_does_not_follow_indirect_calls)
{
	CHECK(!FINDS_VERW("call *1f(%rip); ret; 1:" VERW));
}

TEST(verw_search_terminates_on_many_long_functions)
{
	CHECK(!FINDS_VERW(".rept 4000; call 1f; 1: ; .endr"));
	CHECK(guest.read_count < 2 * 1024 * EPTI_MAX_ADDRESSES);
}
