import time
from fractions import Fraction

import pytest

from jaxrl.rewards.numbers import final_number

# Each is tried in a box, in running LaTeX, and alone as a column holds it.
NUMBERS = {
    r"\frac{3}{4}": "3/4",
    r"\dfrac{3}{4}": "3/4",
    r"\tfrac34": "3/4",
    r"\frac 1{20}": "1/20",
    r"\frac{ 3 }{ 4 }": "3/4",
    r"-\frac{3}{4}": "-3/4",
    r"- \frac{3}{4}": "-3/4",
    r"\frac{-3}{4}": "-3/4",
    r"-\frac{3}{-4}": "3/4",
    r"\frac{1.5}{2}": "3/4",
    r"\frac{1{,}000}{3}": "1000/3",
    r"2\frac{1}{2}": "5/2",
    r"-2 \frac{1}{2}": "-5/2",
    r"\left(\frac{1}{2}\right)": "1/2",
    r"\displaystyle\frac{1}{2}": "1/2",
    "2 1/2": "5/2",
    "2½": "5/2",
    "3 / 4": "3/4",
    "1{,}000": 1000,
    r"1\,000\,000": 10**6,
    r"10,\!000": 10000,
    r"1\ 000.5": "1000.5",
    r"\$1{,}250.50": "1250.5",
    r"-\$5": -5,
    r"\$-5": -5,
    "\N{MINUS SIGN}5": -5,
    "+5": 5,
    r"12.5\%": "12.5",
    r"45^\circ": 45,
    r"-45^{\circ}": -45,
    r"20^\circ\text{C}": 20,
    "20°C": 20,
    r"18 \text{ dollars}": 18,
    r"\text{18 apples}": 18,
    r"\textbf{-18}": -18,
    r"\mathbf{18}": 18,
    r"25\text{ cm}^2": 25,
    r"25\,\mathrm{m}^{3}": 25,
    r"25 \text{ cm^2}": 25,
    r"9.8 \text{ m/s}^2": "9.8",
    "25 cm²": 25,
    "5kg": 5,
    "2kgs": 2,
    "3/4ths": "3/4",
    "{42}": 42,
    r"\bf 42": 42,
    r"{\bf -42}": -42,
    r"-\underline{42}": -42,
    r"\underline{\frac{1}{2}}": "1/2",
    r"\color{red}{42}": 42,
    r"\color{red} 42": 42,
    r"\textcolor{red}{\textbf{42}} \text{ cm}": 42,
    r"5 \text{ more apples}": 5,
    r"5 \text{ left over}": 5,
    "2 men": 2,
    "30 sec": 30,
    "18元": 18,
    r"5^{\text{th}}": 5,
    "2^{10}": 1024,
    "10^3": 1000,
    "2^{-2}": "1/4",
    "-2^2": -4,
    r"3 \times 10^{5}": 300000,
    r"1.5\cdot10^{-3}": "0.0015",
    "1e-05": "1/100000",
    r"1.5 \text{ million}": 1500000,
    r"\sqrt{16}": 4,
    "x = -7": -7,
    "x_1 = 7": 7,
    r"2 + 3 = 5": 5,
    r"\frac{1}{3} \approx 0.33": "0.33",
}
NOT_NUMBERS = [
    *(
        r"\sqrt{2}",
        r"\sqrt2",
        r"2\sqrt{3}",
        r"2\sqrt{4}",
        r"\sqrt[3]{8}",
        "√2",
        "sqrt(2)",
        r"\sqrt{x + 4}",
        r"\sqrt{-4}",
    ),
    *(r"\frac{\sqrt{3}}{2}", r"\frac{\pi}{2}", r"\frac{1}{x}", r"\frac{1}{2}x", r"\frac{1}{0}", r"\frac{1+2}{3}"),
    *(r"\frac{\frac{1}{2}}{3}", r"\frac{1}{2}^2", r"\left(\frac{1}{2}\right)^2", r"2\frac{3}{2}", r"\pi/2", "1/2/3"),
    *(
        r"2\pi",
        r"2 \pi",
        "2π",
        "3x",
        "2ab",
        "3 + 4i",
        "x + 1",
        "1 + x",
        "x - 1",
        "x-1",
        "5 - 3",
        "5 -3",
        "5-3",
        r"2 \times 3",
    ),
    *(
        "x^2",
        "e^{2}",
        "2^x",
        "2^{n+1}",
        "2^{1/2}",
        "2^0.5",
        "(-2)^2",
        "2^3^2",
        "9^{9999}",
        "101_2",
        "5!",
        "2(3)",
        "2**3",
    ),
    *("(3, 4)", "[1,2)", r"\{1, 2, 3\}", r"(2, \infty)", r"\pm 3", r"1 \pm 2", "x > 5", r"x \le 5", "3:45", "1.2.3"),
    *(r"\log 2", r"\log_2 8", r"\sin(30^\circ)", r"\binom{5}{2}", r"0.\overline{3}", r"0.1\overline{6}", "0.333..."),
    *(r"0.33\ldots", "3{,}14", "1 000", "1,00,000", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", "5k", r"2\mathrm{i}"),
]
PLACES = (r"After 3 days it is $\boxed{%s}$, by rule 7.", r"After 3 days it is $%s$.", r"So \(%s\)", "%s")


@pytest.mark.parametrize(("text", "number"), NUMBERS.items())
def test_latex_is_read_as_its_number(text, number):
    assert [final_number(place % text) for place in PLACES] == [Fraction(number)] * len(PLACES)


@pytest.mark.parametrize("text", NOT_NUMBERS)
def test_no_part_of_an_expression_passes_for_its_value(text):
    assert [final_number(place % text) for place in PLACES] == [None] * len(PLACES)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"\boxed{1} or rather \boxed {2}", 2),
        (r"\boxed 5", 5),
        (r"\boxed{\boxed{5}}", 5),
        (r"\boxed{\text{The answer is } 5}", 5),
        (r"\boxed{A}, as in step 2", None),
        (r"It is 4. \boxed{}", None),
        (r"\boxed{18", None),
        (r"\boxed{3, 4}", None),
        (r"\boxed{3-4}", None),
        (r"\boxed{2 x}", None),
        (r"\boxed{x = 1 \text{ or } x = 2}", None),
        (r"\boxed{x=1, y=2}", None),
        (r"\boxed{y = 2x + 1}", None),
        ("#### \\frac{1}{2}\nQuestion 2", Fraction(1, 2)),
        ("#### 3 + 4", None),
        ("<answer>18</answer>", 18),
        ("<b>18</b>", 18),
        ("<<9*2=18>>18", 18),
        ('{"answer": 18}', 18),
        ("The answer is **18**.", 18),
        ("**Answer:** 18", 18),
        ("The answer is _18_", 18),
        ("Answer:18", 18),
        ("It is 18!", 18),
        ("She earns $18/hour", 18),
        ("a 5-day trip", 5),
        ("Totals:\n- 18 eggs", 18),
        ("Total - 18", 18),
        ("- 42", 42),
        (r"\boxed{- 42}", -42),
        ("It is a *42*", 42),
        ("It is 2 *3* 4", None),
        ("It costs 42 - a bargain", 42),
        ("So 42 - a is the rest", None),
        ("It is 42(dollars)", 42),
        ("It is 3x faster", 3),
        (r"\boxed{\text{The most that she can buy is } 5}", 5),
        (r"\boxed{\text{not } 5}", None),
        (r"\boxed{\text{less than } 5}", None),
        (r"\boxed{\text{at least 5}}", None),
        (r"\boxed{5 \text{ or more}}", None),
        (r"\boxed{sin 30}", None),
        (r"\boxed{\operatorname{sin} 30}", None),
        (r"\boxed{log 2}", None),
        (r"\boxed{2 pi}", None),
        (r"\boxed{2 xy}", None),
        (r"\boxed{{2}^{x}}", None),
        ("It is negative 5", -5),
        ("答案是18。", 18),
        ("答案是-18。", -18),
        ("\\begin{align}\nx &= 5 \\\\\n\\end{align}", 5),
        ("\\[\n18\n\\]", 18),
    ],
)
def test_the_final_number_among_others(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    "piece", ["1", "1,", "1 ", "{", " ", "a", "ab ", r"\text{", r"\frac{", "9^", "*a ", r"\color{"]
)
def test_a_completion_that_repeats_itself_is_read_at_once(piece):
    started = time.process_time()
    for place in (r"\boxed{%s 1}", r"\boxed{1 %s+}", r"\text{%s", "%s"):
        final_number(place % (piece * 5000))
    assert time.process_time() - started < 2
