// How the views that manage the server write numbers and times.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// It has the date too, unless that is today.
export function timeOfDay(seconds, timeStyle = "medium") {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { timeStyle, dateStyle: isToday ? undefined : "medium" });
}
