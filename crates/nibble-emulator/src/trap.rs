//! Turns a kernel's bad access into an error. Signals from any other code go to the handler that was there before.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::{io, mem, ptr};

use anyhow::{Context, Result, anyhow};

use crate::abi::Thread;
use crate::stacks;

const SIGNALS: [c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE];

static PREVIOUS: [OnceLock<libc::sigaction>; SIGNALS.len()] = [const { OnceLock::new() }; SIGNALS.len()];

pub fn install() -> Result<()> {
    // SAFETY: zeros are valid for these C structs, and each call gets valid pointers or the nulls that it allows.
    unsafe {
        // The handler must outlive any `dlclose` of the library that holds it. In a program this finds nothing to pin.
        let mut library: libc::Dl_info = mem::zeroed();
        if libc::dladdr(handle as *const c_void, &mut library) != 0 {
            libc::dlopen(library.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
        for (signal, previous) in SIGNALS.into_iter().zip(&PREVIOUS).filter(|(_, previous)| previous.get().is_none()) {
            let (mut action, mut replaced): (libc::sigaction, libc::sigaction) = mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            if libc::sigaction(signal, &action, &mut replaced) != 0 {
                return Err(io::Error::last_os_error()).context("cannot install the emulator's signal handler");
            }
            previous.get_or_init(|| replaced);
        }
    }
    Ok(())
}

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: with SA_SIGINFO the system passes valid pointers of these types.
    let (details, registers) = unsafe { (&*info, &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs) };
    let stack = registers[libc::REG_RSP as usize] as usize;
    let from_instruction = details.si_code > 0;
    let Some(thread) = stacks::thread_at(stack).filter(|_| from_instruction) else {
        // SAFETY: these are the handler's own arguments.
        return unsafe { pass_on(signal, info, context, from_instruction) };
    };
    // Return into `report`. The kernel's frames are dead, so it starts just below those that the fiber began with.
    registers[libc::REG_RIP as usize] = report as *const () as i64;
    registers[libc::REG_RSP as usize] = (thread - 4096 - 8) as i64;
    registers[libc::REG_RDI as usize] = thread as i64;
    registers[libc::REG_RSI as usize] = signal.into();
    // SAFETY: all four signals carry an address.
    registers[libc::REG_RDX as usize] = unsafe { details.si_addr() } as i64;
}

unsafe fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void, from_instruction: bool) {
    type Detailed = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    let Some(previous) = SIGNALS.iter().position(|&s| s == signal).and_then(|index| PREVIOUS[index].get()) else {
        return;
    };
    // SAFETY: the earlier handler is called as its flags say, and `sigaction` and `raise` are safe in a handler.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                // An instruction that failed fails again on return.
                libc::sigaction(signal, previous, ptr::null_mut());
                if !from_instruction {
                    libc::raise(signal);
                }
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Detailed>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, unsafe extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

extern "C" fn report(thread: &Thread, signal: c_int, address: usize) {
    thread.require(Err(match signal {
        libc::SIGFPE => anyhow!("an integer division by zero, or one that overflows"),
        libc::SIGILL => anyhow!("a misaligned access"),
        _ => anyhow!("an access outside {}", thread.block.describe(address)),
    }))
}
