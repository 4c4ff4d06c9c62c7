/// How to open a [`GdsFile`](crate::GdsFile).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) is_strict: bool,
    pub(crate) threads: usize,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fails a transfer that would take the fallback through host buffers. cuFile's compatibility
    /// mode is not refused: it is known only afterwards, from the transfer's path.
    pub fn strict(mut self, strict: bool) -> Self {
        self.is_strict = strict;
        self
    }

    /// The most threads that one transfer is split over. Zero, the default, means one for each
    /// core, from 2 to 8.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }
}
