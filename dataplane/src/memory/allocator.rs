//! glibc's allocator, which SQLite uses too.

/// By default each batch's buffers go back to the kernel and are faulted in again for the next, which
/// costs more than filling them. This keeps a little, and still returns large messages at once.
pub fn keep_batch_buffers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "mallopt takes two numbers, and touches none of our memory")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
    }
}
