// SPDX-License-Identifier: GPL-2.0
/* Waits until a vCPU is in ORACLE_HOLD_FOR_HOST, releases that vCPU, and exits. */
#include <unistd.h>

#include "oracle.h"

#define POLL_INTERVAL_US	200

int main(void)
{
	while (!oracle_is_waiting_for_host())
		usleep(POLL_INTERVAL_US);
	oracle_release(1);
	return 0;
}
