//! A bar chart as SVG.

use crate::report::whole;

const WIDTH: usize = 720;
const LABEL_WIDTH: usize = 200;
const MAX_BAR_LENGTH: f64 = 440.0;
const ROW_HEIGHT: usize = 26;

/// Each bar has a label, a value, and whether it stands out.
pub(crate) fn bars(title: &str, bars: &[(String, f64, bool)]) -> String {
    let largest = bars.iter().map(|(_, value, _)| *value).fold(1.0, f64::max);
    let height = ROW_HEIGHT * (bars.len() + 2);
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" font-family=\"sans-serif\" \
         font-size=\"14\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"{LABEL_WIDTH}\" y=\"24\" font-weight=\"bold\">{title}</text>\n"
    );
    for (index, (label, value, stands_out)) in bars.iter().enumerate() {
        let (top, length) = (ROW_HEIGHT * (index + 1) + 12, (value / largest * MAX_BAR_LENGTH) as usize);
        let (baseline, colour) = (top + 14, if *stands_out { "#1f6feb" } else { "#a8b1bb" });
        svg += &format!(
            "<text x=\"{}\" y=\"{baseline}\" text-anchor=\"end\">{label}</text>\
             <rect x=\"{LABEL_WIDTH}\" y=\"{top}\" width=\"{length}\" height=\"18\" fill=\"{colour}\"/>\
             <text x=\"{}\" y=\"{baseline}\">{}</text>\n",
            LABEL_WIDTH - 8,
            LABEL_WIDTH + length + 6,
            whole(*value),
        );
    }
    svg + "</svg>\n"
}
