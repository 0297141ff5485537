// SPDX-License-Identifier: GPL-2.0
/* Print the core-scheduling cookie of each thread ID in the arguments. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

int main(int argc, char **argv)
{
	unsigned long long cookie;

	for (int i = 1; i < argc; i++) {
		if (prctl(PR_SCHED_CORE, PR_SCHED_CORE_GET, atol(argv[i]),
			  PR_SCHED_CORE_SCOPE_THREAD, &cookie))
			err(1, "thread %s", argv[i]);
		printf("%llu\n", cookie);
	}
	return 0;
}
