//! Keeps text from traced processes harmless in a terminal.

/// `text` with control and direction-changing characters spelled out.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_and_line_ends_are_spelled_out() {
        let shown = super::printable("é\x1b[2J\n\u{202e}");
        assert_eq!(shown, "é\\u{1b}[2J\\n\\u{202e}");
    }
}
