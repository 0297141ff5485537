// SPDX-License-Identifier: GPL-2.0
#include <dlfcn.h>

#include "unit.h"

int main(int argc, char **argv)
{
	void (*test)(void) = NULL;
	char symbol[128];

	if (argc == 2) {
		snprintf(symbol, sizeof(symbol), "test_%s", argv[1]);
		test = dlsym(RTLD_DEFAULT, symbol);
	}
	if (!test) {
		fprintf(stderr, "usage: %s NAME, where TEST(NAME) defines a test\n", argv[0]);
		return 2;
	}

	guest_reset();
	test();
	return 0;
}
