// SPDX-License-Identifier: GPL-2.0
/* Executes a command with the credential that exempts its processes from isolation. */
#define _DEFAULT_SOURCE
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <grp.h>
#include <linux/limits.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/io.h>
#include <unistd.h>

#include "../kvm/eptI/abi.h"
#include "tool.h"

/* The exit statuses of env(1). */
#define STATUS_RUN_FAILED	125
#define STATUS_CANNOT_EXECUTE	126
#define STATUS_NOT_FOUND	127

#define PORT_COUNT		16

/* KVM checks a process at most once in a jiffy, and may be rate-limited. */
#define POLL_COUNT		50
#define POLL_MICROSECONDS	1000

static void acquire_credential(void)
{
	for (unsigned int index = 0; index < PORT_COUNT; index++) {
		if (!ioperm(KVM_EPTI_EXEMPT_PORT_BASE + index, 1, KVM_EPTI_EXEMPT_PORT_MASK >> index & 1))
			continue;
		err(STATUS_RUN_FAILED, "%s", errno == EPERM ?
		    "--exempt needs CAP_SYS_RAWIO, and a kernel that is not in lockdown" :
		    "--exempt needs the system call ioperm");
	}
}

/* The command runs in any case: the policy or the host may change later. */
static void warn_unless_exempt(void)
{
	struct host_status status;

	for (int poll_count = 0; poll_count < POLL_COUNT; poll_count++) {
		read_host_status(&status);
		if (status.meltdown & KVM_EPTI_CPUID_IS_EXEMPT)
			return;
		if (!(status.meltdown & KVM_EPTI_CPUID_MAY_EXEMPT)) {
			warnx("the host does not allow exemptions; --exempt has no effect until it does");
			return;
		}
		usleep(POLL_MICROSECONDS);
	}
	warnx("--exempt has no effect yet: it needs a guest that `epti-guest status` shows as protected, without KPTI");
}

static FILE *open_database(const char *path)
{
	FILE *file = fopen(path, "r");

	if (!file)
		err(STATUS_RUN_FAILED, "cannot read %s", path);
	return file;
}

static void set_groups(const struct passwd *user)
{
	static gid_t group_ids[NGROUPS_MAX];
	FILE *file = open_database("/etc/group");
	const struct group *group;
	size_t group_count = 0;

	group_ids[group_count++] = user->pw_gid;
	while ((group = fgetgrent(file))) {
		for (char **member = group->gr_mem; *member; member++) {
			if (!strcmp(*member, user->pw_name) && group_count < NGROUPS_MAX)
				group_ids[group_count++] = group->gr_gid;
		}
	}
	fclose(file);

	if (setgroups(group_count, group_ids) || setgid(user->pw_gid))
		err(STATUS_RUN_FAILED, "cannot set the groups of user '%s'", user->pw_name);
}

/* A static program cannot load the guest's NSS modules, so this reads the files. */
static void switch_user(const char *name)
{
	FILE *file = open_database("/etc/passwd");
	const struct passwd *user;

	do {
		user = fgetpwent(file);
		if (!user)
			errx(STATUS_RUN_FAILED, "/etc/passwd has no user '%s'", name);
	} while (strcmp(user->pw_name, name));
	fclose(file);

	set_groups(user);
	if (setuid(user->pw_uid))
		err(STATUS_RUN_FAILED, "cannot switch to user '%s'", name);
}

_Noreturn void execute_exempt_command(int argc, char **argv)
{
	static const struct option long_options[] = {
		{ "exempt", no_argument, NULL, 'e' },
		{ "user", required_argument, NULL, 'u' },
		{}
	};
	const char *user_name = NULL;
	bool exempt = false;
	int option;

	while ((option = getopt_long(argc, argv, "+", long_options, NULL)) == 'e' || option == 'u') {
		if (option == 'e')
			exempt = true;
		else
			user_name = optarg;
	}
	if (option != -1 || !exempt || optind == argc)
		errx(STATUS_RUN_FAILED, "usage: epti-guest run --exempt [--user NAME] -- COMMAND...");

	acquire_credential();
	if (user_name)
		switch_user(user_name);
	warn_unless_exempt();

	execvp(argv[optind], argv + optind);
	err(errno == ENOENT ? STATUS_NOT_FOUND : STATUS_CANNOT_EXECUTE, "cannot execute '%s'",
	    argv[optind]);
}
