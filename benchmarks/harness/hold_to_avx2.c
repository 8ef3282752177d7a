/* Preloaded, this makes Python see a CPU with AVX2 and nothing later. XLA's matmuls obey no flag.
   Linux then traps each CPUID, which needs `cpuid_fault` in /proc/cpuinfo. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || *(unsigned short *)saved[REG_RIP] != 0xA20F) {
    signal(number, SIG_DFL); /* A real fault, which now happens again. */
    return;
  }
  unsigned leaf = saved[REG_RAX], part = saved[REG_RCX], a, b, c, d;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, part, a, b, c, d);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 7 && part == 0) b &= ~0xDC230000, c &= ~0x5942, d &= ~0x3C0010C; /* AVX-512, AMX */
  if (leaf == 7 && part == 1) a = d = 0; /* AVX-VNNI, bf16, AVX10 */
  saved[REG_RAX] = a, saved[REG_RBX] = b, saved[REG_RCX] = c, saved[REG_RDX] = d;
  saved[REG_RIP] += 2;
}

__attribute__((constructor)) static void hold(void) {
  /* The compiler that PyTorch starts has its own use for that signal. */
  if (strncmp(program_invocation_short_name, "python", 6)) return;
  struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, NULL);
  if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
    fputs("This machine cannot trap CPUID, so it cannot be held to AVX2.\n", stderr);
    exit(1);
  }
}
