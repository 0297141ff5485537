/* SPDX-License-Identifier: GPL-2.0 */
/* Macros that declare unit tests and assemble their guest code. */
#ifndef UNIT_UNIT_H
#define UNIT_UNIT_H

#include "guest.h"

/* main.c finds a test by its symbol.  Each test starts with a guest that has no mappings. */
#define TEST(name)	void test_##name(void)

struct code {
	const u8 *bytes;
	size_t length;
};

#define __CODE(text, number)								\
({											\
	extern const u8 code_##number[], code_end_##number[];				\
											\
	asm(".pushsection .rodata\ncode_" #number ":\n" text				\
	    "\ncode_end_" #number ":\n.popsection");					\
	(struct code){ code_##number, code_end_##number - code_##number };		\
})
#define _CODE(text, number)	__CODE(text, number)

/* Assembles @text into a struct code.  Do not use it in a loop: unrolling duplicates its labels. */
#define CODE(text)		_CODE(text, __COUNTER__)

#endif
