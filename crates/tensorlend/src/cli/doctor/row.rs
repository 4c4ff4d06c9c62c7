//! One line of the report as text.

use std::fmt;

pub(super) fn row(f: &mut fmt::Formatter<'_>, mark: &str, name: &str, text: &str) -> fmt::Result {
    writeln!(f, "  {mark:<4}  {name:<17} {text}")
}
